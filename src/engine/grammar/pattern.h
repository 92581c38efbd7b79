#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace millrace {

// A schema's `pattern` may match anywhere, and the library's match whole. This is one of the latter, in ASCII, whose
// every match satisfies `pattern`. Nothing if that has what the library would misread or could not put in JSON:
// lookaround, a back reference, a boundary, a Unicode class, an anchor within, or a literal that JSON escapes.
std::optional<std::string> whole_pattern(std::string_view pattern);

// It matches only this text.
std::string literal_pattern(std::string_view text);

}  // namespace millrace

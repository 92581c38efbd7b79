#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace millrace {

// The library writes counted repetitions out, and its time grows faster than their length.
inline constexpr size_t kMaxRepeatedCharacters = 1024;
inline constexpr size_t kMaxPatternDepth = 32;

struct WholePattern {
  std::string text;
  size_t repeated_characters = 0;
};

// A schema's `pattern` may match anywhere, and the library's match whole. This is one of the latter, in ASCII, whose
// every match satisfies `pattern`. Nothing if that is unsound or past the limits above, or has what the library would
// misread or could not put in JSON: lookaround, a back reference, a boundary, a Unicode class, an anchor within, or a
// place that only an escape can fill.
std::optional<WholePattern> whole_pattern(std::string_view pattern);

// For the formats whose patterns in the library allow invalid values, such as the 31st of February.
std::optional<std::string> format_pattern(std::string_view format);

// It matches only this text.
std::string literal_pattern(std::string_view text);

}  // namespace millrace

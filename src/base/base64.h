#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace millrace {

std::string to_base64(std::string_view bytes);
// Nothing unless the digits are the standard ones, with their padding.
std::optional<std::string> from_base64(std::string_view digits);

// A file as clients send it: in base64 of either alphabet, perhaps broken into lines, unpadded or in a data URL.
std::optional<std::string> from_inline_data(std::string_view text);

}  // namespace millrace

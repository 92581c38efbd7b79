#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace millrace {

// Decimal digits and nothing else, after a minus if `Whole` has a sign. Nothing if they do not fit.
template <typename Whole = uint64_t>
std::optional<Whole> parse_whole(std::string_view digits) {
  Whole value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(value) : std::nullopt;
}

// The bytes that UTF-8's byte order mark takes at the start of this text, if it has one.
inline size_t byte_order_mark_bytes(std::string_view text) { return text.starts_with("\xef\xbb\xbf") ? 3 : 0; }

}  // namespace millrace

// Sizes, rates and durations, and reading numbers as users type them.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace millrace {

inline constexpr uint64_t kKiB = 1024;
inline constexpr uint64_t kMiB = 1024 * kKiB;
inline constexpr uint64_t kGiB = 1024 * kMiB;

constexpr uint64_t divide_up(uint64_t value, uint64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr uint64_t round_up(uint64_t value, uint64_t multiple) { return divide_up(value, multiple) * multiple; }
constexpr uint64_t round_down(uint64_t value, uint64_t multiple) { return value / multiple * multiple; }

// 0 if there is no `whole`.
template <typename Part, typename Whole>
constexpr double ratio(Part part, Whole whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

// "8G", "8GB" and "7.5g" are decimal, and "8GiB" is binary. Only 0 and counts of 100000 bytes or more need no unit.
uint64_t parse_bytes(std::string_view text);

// Decimal units, as drives are sold: "17.5 MB".
std::string format_bytes(uint64_t bytes);
// "7.10 GB/s".
std::string format_rate(double bytes_per_second);
// "0.42 s", "12 s", "3 min 20 s", "2 h 5 min".
std::string format_duration(double seconds);

// Decimal digits and nothing else, after a minus if `Whole` has a sign. Nothing if they do not fit.
template <typename Whole = uint64_t>
std::optional<Whole> parse_whole(std::string_view digits) {
  Whole value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(value) : std::nullopt;
}

// ASCII letters only.
inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& character : lower) {
    if (character >= 'A' && character <= 'Z') character = static_cast<char>(character - 'A' + 'a');
  }
  return lower;
}

inline std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  const size_t start = text.find_first_not_of(kBlanks);
  if (start == std::string_view::npos) return "";
  return text.substr(start, text.find_last_not_of(kBlanks) + 1 - start);
}

// The bytes that UTF-8's byte order mark takes at the start of this text, if it has one.
inline size_t byte_order_mark_bytes(std::string_view text) { return text.starts_with("\xef\xbb\xbf") ? 3 : 0; }

// The trimmed words between commas, including empty ones.
std::vector<std::string_view> split_list(std::string_view list);

}  // namespace millrace

#include "base/units.h"

#include <fmt/format.h>
#include <array>
#include <cctype>
#include <cmath>

#include "base/error.h"

namespace millrace {

uint64_t parse_bytes(std::string_view text) {
  constexpr double kMaxBytes = 1e18;
  // People who leave out the unit mean gigabytes or megabytes. Programs mean bytes, and give more digits.
  constexpr double kLeastBareBytes = 1e5;
  const std::string_view number = text.substr(0, text.find_first_not_of("0123456789."));
  std::string unit;
  for (const char letter : text.substr(number.size())) {
    if (letter != ' ' || !unit.empty()) unit += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  if (unit.ends_with('b')) unit.pop_back();
  const bool is_binary = unit.size() == 2 && unit[1] == 'i';
  const size_t prefix = unit.size() == 1 || is_binary ? std::string_view("kmgt").find(unit[0]) : std::string_view::npos;

  double digits = 0;
  double divisor = 1;
  const size_t point = number.find('.');
  for (size_t index = 0; index < number.size(); ++index) {
    if (index == point) continue;
    digits = digits * 10 + (number[index] - '0');
    if (index > point) divisor *= 10;
  }
  const double bytes = digits * (unit.empty() ? 1 : std::pow(is_binary ? 1024 : 1000, prefix + 1)) / divisor;
  if (number.empty() || number == "." || point != number.rfind('.') ||
      (!unit.empty() && prefix == std::string_view::npos) || !(bytes <= kMaxBytes)) {
    fail("{} is not a size such as 500MB, 8G or 7.5GiB", quote(text));
  }
  if (unit.empty() && !lower_case(text).ends_with('b') && bytes > 0 && bytes < kLeastBareBytes)
    fail("{0} has no unit; write {1}GB or {1}MB, or {1}B for bytes", quote(text), number);
  return static_cast<uint64_t>(bytes);
}

std::string format_bytes(uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"kB", "MB", "GB", "TB", "PB", "EB"};
  double value = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  for (; value >= 999.5; value /= 1000) ++unit;
  const int decimals = value < 9.995 ? 2 : value < 99.95 ? 1 : 0;
  return fmt::format("{:.{}f} {}", value, decimals, kUnits.at(unit));
}

std::string format_rate(double bytes_per_second) {
  return format_bytes(std::isfinite(bytes_per_second) ? static_cast<uint64_t>(bytes_per_second) : 0) + "/s";
}

std::string format_duration(double seconds) {
  if (seconds < 10) return fmt::format("{:.2f} s", seconds);
  const auto whole = std::llround(seconds);
  if (whole < 120) return fmt::format("{} s", whole);
  if (whole < 3600) return fmt::format("{} min {} s", whole / 60, whole % 60);
  return fmt::format("{} h {} min", whole / 3600, whole % 3600 / 60);
}

std::vector<std::string_view> split_list(std::string_view list) {
  std::vector<std::string_view> words;
  for (size_t start = 0; start <= list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    words.push_back(trimmed(list.substr(start, end - start)));
    start = end + 1;
  }
  return words;
}

}  // namespace millrace

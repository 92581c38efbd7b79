#pragma once

#include <cstdint>
#include <string>

namespace millrace {

inline constexpr uint64_t kKiB = 1024;
inline constexpr uint64_t kMiB = 1024 * kKiB;
inline constexpr uint64_t kGiB = 1024 * kMiB;

constexpr uint64_t divide_up(uint64_t value, uint64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr uint64_t round_up(uint64_t value, uint64_t multiple) { return divide_up(value, multiple) * multiple; }
constexpr uint64_t round_down(uint64_t value, uint64_t multiple) { return value / multiple * multiple; }

// Decimal units, as drives are sold: "17.5 MB".
std::string format_bytes(uint64_t bytes);
// "7.10 GB/s".
std::string format_rate(double bytes_per_second);
// "0.42 s", "12 s", "3 min 20 s", "2 h 5 min".
std::string format_duration(double seconds);

}  // namespace millrace

#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace millrace {

// A bit for each drive. It has room for a full set of drives and for as many that they replace.
using DriveSet = uint32_t;

inline constexpr size_t kMaxDrives = 16;
inline constexpr size_t kMaxRecordedDrives = 2 * kMaxDrives;

constexpr DriveSet only_drive(size_t drive) { return DriveSet{1} << drive; }
constexpr size_t count_drives(DriveSet set) { return static_cast<size_t>(std::popcount(set)); }

// In ascending order.
template <typename Visit>
void for_each_drive(DriveSet set, Visit visit) {
  for (; set != 0; set &= set - 1) visit(static_cast<size_t>(std::countr_zero(set)));
}

}  // namespace millrace

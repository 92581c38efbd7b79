#pragma once

#include <limits>
#include <span>
#include <vector>

#include "storage/formats/drive_set.h"
#include "storage/formats/packed_sizes.h"
#include "storage/formats/usage_counts.h"

namespace millrace {

// As a number of copies: second homes for as much as there is room for.
inline constexpr double kCopiesThatFit = std::numeric_limits<double>::infinity();

struct PlanDrive {
  double bytes_per_second = 0;  // 0 for a drive that must be emptied.
  uint64_t capacity_bytes = std::numeric_limits<uint64_t>::max();
};

// Of each drive's capacity, this much is left for rounding to whole extents.
uint64_t planning_slack_bytes(const ExtentGrid& grid);

// The drives of each extent. Every weight is spread in proportion to the rates, and stays where it is (`homes`; empty
// if nothing is placed) as far as that allows. A fraction of a copy goes to the experts that have it already, then to
// the most used, then to the trunk. Fails if the copies do not fit.
std::vector<DriveSet> plan_homes(const ExtentGrid& grid, std::span<const PlanDrive> drives, double copies,
                                 std::vector<DriveSet> homes = {}, const UsageCounts* usage = nullptr,
                                 const PackedSizes& packed = {});

}  // namespace millrace

// Choosing each extent's drives, so that every weight is spread in proportion to their rates.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "storage/formats/manifest.h"
#include "storage/formats/usage_counts.h"

namespace millrace {

struct Claim {
  double weight = 0;
  double least = 0;
  double most = 0;
};

// Divides `total` in proportion to the weights, as far as the bounds allow.
std::vector<double> divide_within_bounds(double total, std::span<const Claim> claims);

// For each drive, the fraction that it holds of the weights with the base number of homes, and of those with one more.
struct Shares {
  std::vector<double> base;
  std::vector<double> extra;
};

// In proportion to the rates, except that no drive holds a byte twice or passes its room. The bytes must fit.
Shares divide_among_drives(std::span<const double> rates, std::span<const double> room, size_t base_homes,
                           double base_bytes, double extra_bytes);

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

#pragma once

#include <span>
#include <vector>

// How much each drive should hold. Amounts are bytes.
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

}  // namespace millrace

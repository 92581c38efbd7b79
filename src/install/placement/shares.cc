#include "install/placement/shares.h"

#include <algorithm>
#include <cmath>

namespace millrace {
namespace {

std::vector<double> unlimited_shares(std::span<const double> rates, size_t homes) {
  std::vector<Claim> claims;
  for (const double rate : rates) claims.push_back({rate, 0, 1});
  return divide_within_bounds(static_cast<double>(homes), claims);
}

}  // namespace

std::vector<double> divide_within_bounds(double total, std::span<const Claim> claims) {
  std::vector<double> parts(claims.size());
  const auto sum_at = [&](double exponent) {
    double sum = 0;
    for (size_t index = 0; index < claims.size(); ++index) {
      const Claim& claim = claims[index];
      sum += parts[index] = std::max(claim.least, std::min(claim.most, claim.weight * std::exp2(exponent)));
    }
    return sum;
  };
  // Bisects the logarithm of the factor from weights to parts.
  double low = -200;
  double high = 200;
  for (int step = 0; step < 64; ++step) {
    const double middle = (low + high) / 2;
    (sum_at(middle) < total ? low : high) = middle;
  }
  sum_at(high);
  return parts;
}

Shares divide_among_drives(std::span<const double> rates, std::span<const double> room, size_t base_homes,
                           double base_bytes, double extra_bytes) {
  const std::vector<double> ideal_base = unlimited_shares(rates, base_homes);
  const std::vector<double> ideal_extra = unlimited_shares(rates, base_homes + 1);
  const double extra_stored = extra_bytes * static_cast<double>(base_homes + 1);

  // Totals come first: any that fit can be split between the two kinds, but one kind's best shares may leave no room
  // for the other.
  std::vector<Claim> claims;
  for (size_t drive = 0; drive < rates.size(); ++drive) {
    claims.push_back({ideal_base[drive] * base_bytes + ideal_extra[drive] * extra_bytes, 0,
                      std::min(room[drive], base_bytes + extra_bytes)});
  }
  const std::vector<double> totals =
      divide_within_bounds(base_bytes * static_cast<double>(base_homes) + extra_stored, claims);
  for (size_t drive = 0; drive < rates.size(); ++drive) {
    const double total = totals[drive];
    claims[drive] = {total > 0 ? ideal_extra[drive] * total / claims[drive].weight : 0,
                     std::max(0.0, total - base_bytes), std::min(total, extra_bytes)};
  }
  const std::vector<double> extra = divide_within_bounds(extra_stored, claims);

  Shares shares;
  for (size_t drive = 0; drive < rates.size(); ++drive) {
    shares.base.push_back(base_bytes > 0 ? (totals[drive] - extra[drive]) / base_bytes : 0);
    shares.extra.push_back(extra_bytes > 0 ? extra[drive] / extra_bytes : 0);
  }
  return shares;
}

}  // namespace millrace

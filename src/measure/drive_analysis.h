#pragma once

#include <functional>
#include <span>
#include <vector>

#include "storage/checkpoint/config.h"

// What measured rates mean. All rates are in bytes a second.
namespace millrace {

// A rate below this share of another is clearly slower, beyond what two trials of one drive differ by.
inline constexpr double kClearlySlower = 0.85;

// Drives that slow each other down.
struct SharedLink {
  std::vector<size_t> drives;  // Ascending.
  double alone_rate = 0;       // The sum of each alone.
  double together_rate = 0;
};

// Reads from just these drives at once, and gives their rates in the same order.
using JointTrial = std::function<std::vector<double>(const std::vector<size_t>& drives)>;

// From each drive's rate alone and with all others reading. It runs further trials only if some drive was slowed: at
// most N + 1 for each of N drives.
std::vector<SharedLink> find_shared_links(std::span<const double> alone_rates, std::span<const double> together_rates,
                                          const JointTrial& trial);

// The best that drives allow with no expert cache, the trunk in memory, and computing that costs no time.
struct DriveLimits {
  uint64_t token_bytes = 0;
  uint64_t prompt_bytes = 0;  // Every expert once, which is what all but short prompts need.
  double tokens_per_second = 0;
  double prompt_seconds = 0;
};

DriveLimits drive_limits(const ModelConfig& config, double rate);

}  // namespace millrace

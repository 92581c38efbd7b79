// Which host computes each of a layer's experts. A layer is as slow as its busiest host.
#pragma once

#include <span>
#include <vector>

#include "storage/checkpoint/config.h"

namespace millrace {

// The rank for each of a layer's experts.
using Deal = std::vector<uint8_t>;
inline constexpr uint8_t kNoHost = 255;

// What a host has of an expert.
enum class Possession : uint8_t { kNone, kOnDisk, kCached };

struct DealtHost {
  std::span<const Possession> experts;  // Of the layer.
  double read_seconds = 1;              // For one expert.
  double compute_seconds = 0;           // For each unit of expert_work().
  double other_read_seconds = 0;        // What else its drives have to do in a layer.
  double send_seconds = 0;              // For one result, while the other helpers send theirs.
};

// With few rows, the time goes to reading the weights from memory.
constexpr double expert_work(size_t rows) { return 1 + static_cast<double>(rows) / 8; }

struct Dealing {
  Deal deal;
  double seconds = 0;  // Of the busiest host.
};

// `chosen` has an entry for each route. What no host has goes to the first. An expert tends to stay with the host that
// `guessed`, which may be empty, has asked to read it ahead.
Dealing deal_experts(std::span<const DealtHost> hosts, std::span<const uint32_t> chosen, const Deal& guessed = {});

}  // namespace millrace

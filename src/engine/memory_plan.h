#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/catalogue.h"

namespace millrace {

// How the memory that is available at start-up is divided.
struct MemoryPlan {
  uint64_t trunk_bytes = 0;
  size_t expert_buffers = 0;
  size_t cache_slots = 0;
  // The rest is shared by the latent cache and a pass's rows.
  uint64_t flexible_bytes = 0;
  uint64_t bytes_per_position = 0;
  uint64_t bytes_per_row = 0;

  // The most rows of a pass while the context holds `positions`. Throws an Error if that is none.
  size_t rows_per_pass(size_t positions) const;
};

// Throws an Error that gives the minimum if `available_bytes` is too little. Without `cache_bytes`, the expert cache
// gets half of what is spare.
MemoryPlan plan_memory(const ModelConfig& config, const Catalogue& catalogue, uint64_t available_bytes,
                       std::optional<uint64_t> cache_bytes = std::nullopt);

}  // namespace millrace

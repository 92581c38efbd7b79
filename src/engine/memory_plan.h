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
  // With a Link: the slots through which experts pass on their way in, and those that keep them.
  size_t gpu_expert_buffers = 0;
  size_t gpu_cache_slots = 0;
  // A cache whose size the user did not choose gives way to a long context or a wide pass, which save far more reading.
  bool cache_yields = false;
  // The rest is shared by the latent cache and a pass's rows.
  uint64_t flexible_bytes = 0;
  uint64_t bytes_per_slot = 0;
  uint64_t bytes_per_position = 0;
  uint64_t bytes_per_row = 0;

  // The most rows of a pass while the context holds `positions`. Throws an Error if that is none.
  size_t rows_per_pass(size_t positions) const;
  // What is left of the cache during such a pass.
  size_t cache_slots_beside(size_t positions, size_t rows) const;
  size_t gpu_cache_slots_beside(size_t positions, size_t rows) const;
};

// Throws an Error that gives the minimum if `available_bytes` is too little. Without `cache_bytes`, the expert cache
// gets half of what is spare.
MemoryPlan plan_memory(const ModelConfig& config, const Catalogue& catalogue, uint64_t available_bytes,
                       std::optional<uint64_t> cache_bytes = std::nullopt);

}  // namespace millrace

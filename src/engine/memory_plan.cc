#include "engine/memory_plan.h"

#include <algorithm>

#include "base/error.h"
#include "model/model.h"

namespace millrace {
namespace {

// The tokenizer, the kernels' scratch, logits, and buffers for reading the trunk.
constexpr uint64_t kOverheadBytes = 384 * kMiB;
constexpr size_t kMinExpertBuffers = 4;

}  // namespace

size_t MemoryPlan::rows_per_pass(size_t positions) const {
  const uint64_t latent_bytes = round_up(positions, kPagePositions) * bytes_per_position;
  const uint64_t room_bytes = flexible_bytes + (cache_yields ? cache_slots * bytes_per_slot : 0);
  if (latent_bytes + bytes_per_row > room_bytes) {
    fail("a context of {} tokens needs {} of memory and {} is left for it; shorten it{} or close other programs",
         positions, format_bytes(latent_bytes + bytes_per_row), format_bytes(room_bytes),
         !cache_yields && cache_slots > 0 ? ", lower --cache" : "");
  }
  return (room_bytes - latent_bytes) / bytes_per_row;
}

size_t MemoryPlan::cache_slots_beside(size_t positions, size_t rows) const {
  const uint64_t needed_bytes = round_up(positions, kPagePositions) * bytes_per_position + rows * bytes_per_row;
  if (!cache_yields || needed_bytes <= flexible_bytes) return cache_slots;
  return cache_slots - std::min<uint64_t>(cache_slots, divide_up(needed_bytes - flexible_bytes, bytes_per_slot));
}

size_t MemoryPlan::gpu_cache_slots_beside(size_t /*positions*/, size_t /*rows*/) const { return gpu_cache_slots; }

MemoryPlan plan_memory(const ModelConfig& config, const Catalogue& catalogue, uint64_t available_bytes,
                       std::optional<uint64_t> cache_bytes) {
  MemoryPlan plan{.trunk_bytes = trunk_bytes(catalogue),
                  .bytes_per_position = latent_bytes_per_position(config),
                  .bytes_per_row = Model::workspace_bytes_per_row(config)};
  const uint64_t expert_bytes = expert_layout(config.moe).size_bytes;
  const uint64_t buffer_bytes = ReadScheduler::buffer_bytes_for(expert_bytes);
  // A conversation holds its KDA state and one snapshot of it.
  const uint64_t fixed_bytes = plan.trunk_bytes + 2 * kda_state_bytes(config) + kOverheadBytes;
  const uint64_t minimum_bytes =
      fixed_bytes + kMinExpertBuffers * buffer_bytes + kPagePositions * plan.bytes_per_position + plan.bytes_per_row;
  if (available_bytes < minimum_bytes) {
    fail(
        "this model needs at least {} of memory ({} for its trunk) and {} is available; close other programs or use a "
        "larger machine",
        format_bytes(minimum_bytes), format_bytes(plan.trunk_bytes), format_bytes(available_bytes));
  }
  uint64_t spare_bytes = available_bytes - minimum_bytes;
  const uint64_t all_experts = (config.layers() - config.dense_layers) * config.moe.experts;
  // A chosen size counts the experts alone; the default counts their buffers, which are a little larger.
  plan.cache_slots = std::min(all_experts, cache_bytes ? *cache_bytes / expert_bytes : spare_bytes / 2 / buffer_bytes);
  if (cache_bytes && plan.cache_slots * buffer_bytes > spare_bytes) {
    fail("an expert cache of {} does not fit, since {} of memory is spare; lower --cache", format_bytes(*cache_bytes),
         format_bytes(spare_bytes));
  }
  plan.cache_yields = !cache_bytes;
  plan.bytes_per_slot = buffer_bytes;
  spare_bytes -= plan.cache_slots * buffer_bytes;
  // With room for a whole layer, a prompt's next layer can be read while this one computes.
  plan.expert_buffers = kMinExpertBuffers + std::min<uint64_t>(config.moe.experts + config.moe.experts_per_token,
                                                               spare_bytes / 3 / buffer_bytes);
  plan.gpu_expert_buffers = kMinExpertBuffers;
  // A tenth of the rest is left to other programs.
  plan.flexible_bytes =
      available_bytes - spare_bytes / 10 - fixed_bytes - (plan.expert_buffers + plan.cache_slots) * buffer_bytes;
  return plan;
}

}  // namespace millrace

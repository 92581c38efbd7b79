#pragma once

#include <span>
#include <vector>

#include "storage/formats/usage_counts.h"
#include "storage/reading/cache_policy.h"
#include "storage/reading/fetch.h"

namespace millrace {

// Keeps the buffers of the experts that the policy chooses. Nothing is copied: an expert stays where it landed, and an
// evicted one lives on for as long as a pass still holds it.
class ExpertCache {
 public:
  ExpertCache(const ModelConfig& config, size_t slots, const UsageCounts& earlier_runs)
      : experts_per_layer_(config.moe.experts),
        policy_(config, slots, earlier_runs),
        held_(config.layers() * config.moe.experts) {}

  void observe(size_t layer, std::span<const ExpertDemand> needed, size_t pass_rows,
               std::span<const uint32_t> kept_above) {
    policy_.observe(layer, needed, pass_rows, kept_above);
    for (const uint32_t expert : kept_above) held_[index_of({static_cast<uint32_t>(layer), expert})] = {};
  }

  const CachePolicy& policy() const { return policy_; }

  const Landed* find(ExpertKey key) const { return policy_.contains(key) ? &held_[index_of(key)] : nullptr; }

  // Returns whether it is kept.
  bool offer(ExpertKey key, const Landed& expert) {
    const auto [admitted, evicted] = policy_.offer(key);
    if (evicted) held_[index_of(*evicted)] = {};
    if (admitted) held_[index_of(key)] = expert;
    return admitted;
  }

  void resize(size_t slots) {
    for (const ExpertKey evicted : policy_.resize(slots)) held_[index_of(evicted)] = {};
  }

 private:
  size_t index_of(ExpertKey key) const { return key.layer * experts_per_layer_ + key.expert; }

  size_t experts_per_layer_;
  CachePolicy policy_;
  std::vector<Landed> held_;
};

}  // namespace millrace

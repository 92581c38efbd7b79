#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "compute/backend.h"
#include "storage/reading/cache_policy.h"

namespace millrace {

// The slots for experts in a backend's own memory. Any of them may keep an expert or serve as a buffer, so an expert
// stays where it was uploaded. They are allocated in slabs, so that the cache can give memory back.
class GpuExpertCache {
 public:
  struct FreeSlot {
    uint32_t slot = 0;
    Fence last_use;  // A write to it has to come after this.
  };

  struct Evicted {
    ExpertKey key;
    uint32_t slot = 0;
  };

  // `buffers` more slots than the cache keeps are always there.
  GpuExpertCache(const ModelConfig& config, Backend& backend, size_t buffers, size_t most_slots,
                 const UsageCounts& earlier_runs);

  static uint64_t bytes_per_slot(const ModelConfig& config);

  CachePolicy& policy() { return policy_; }
  std::byte* address(uint32_t slot) const { return slots_[slot].address; }
  // Of an expert that the policy holds.
  uint32_t slot_of(ExpertKey key) const { return slot_numbers_[index_of(key)]; }

  size_t free_slots() const { return free_.size(); }
  // The one that has been free the longest.
  FreeSlot take_slot();
  void give_back(FreeSlot free) { free_.push_back(std::move(free)); }
  // For an expert that the policy has chosen. The evicted one's slot is the caller's to give back.
  std::optional<Evicted> keep(ExpertKey key, uint32_t slot);

  // The rest need every copy to have passed.

  // Frees every slot that keeps no expert.
  void reclaim();
  // Evicts down to the whole slabs within `slots`. The bytes stay in their slots until release_slabs().
  std::vector<Evicted> evict_to(size_t slots);
  void release_slabs();
  // As far towards `slots` as whole slabs and the backend's free memory go.
  void grow_to(size_t slots);

 private:
  struct Slot {
    std::byte* address = nullptr;
    std::optional<ExpertKey> kept;
  };

  size_t index_of(ExpertKey key) const { return key.layer * experts_per_layer_ + key.expert; }
  size_t in_whole_slabs(size_t slots) const;
  size_t allocated_cache_slots() const { return slots_.size() - buffers_; }
  void add_slab(size_t slots);
  void place(ExpertKey key, uint32_t slot);
  Evicted remove(ExpertKey key);

  Backend& backend_;
  size_t experts_per_layer_;
  uint64_t slot_bytes_;
  size_t buffers_;
  size_t most_slots_;
  size_t slab_slots_;
  CachePolicy policy_;
  std::vector<std::unique_ptr<Buffer>> slabs_;  // The first has `buffers_` slots.
  std::vector<Slot> slots_;                     // Slab after slab.
  std::vector<uint32_t> slot_numbers_;          // By index_of().
  std::deque<FreeSlot> free_;
};

}  // namespace millrace

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/config.h"
#include "storage/usage_counts.h"

namespace millrace {

struct ExpertKey {
  uint32_t layer = 0;
  uint32_t expert = 0;

  bool operator==(const ExpertKey&) const = default;
};

struct ExpertDemand {
  uint32_t expert = 0;
  uint32_t rows = 0;  // Of the pass, routed to this expert.
};

struct Admission {
  bool admitted = false;
  std::optional<ExpertKey> evicted;
};

// Decides which experts a cache of equal slots holds. It holds no bytes, and is for one thread.
//
// An expert is worth its chance of being needed at its layer's next turn, over the layers until that turn: the hits
// that its slot earns in a unit of time. A missed expert comes in only if it is worth more than the one that would go.
class CachePolicy {
 public:
  CachePolicy(const ModelConfig& config, size_t slots, const UsageCounts& earlier_runs);

  size_t slots() const { return slots_; }
  size_t size() const { return size_; }
  bool contains(ExpertKey key) const { return is_held_[index_of(key)]; }

  // Once for each layer of a pass, before its reads. Until the next call, offer() evicts none of `needed`.
  void observe(size_t layer, std::span<const ExpertDemand> needed, size_t pass_rows);
  // As each missed expert lands, in any order. One that is already held is not admitted again.
  Admission offer(ExpertKey key);
  // Returns those evicted, which may be any.
  std::vector<ExpertKey> resize(size_t slots);

 private:
  // Moving averages of the share of a pass's rows that needed an expert, from the shortest memory to the longest.
  using Averages = std::array<float, 4>;

  struct Resident {
    float chance = 0;
    uint32_t expert = 0;

    // Reversed, so that the standard heap has the least likely in front.
    bool operator<(const Resident& other) const {
      return chance != other.chance ? chance > other.chance : expert > other.expert;
    }
  };

  struct Victim {
    size_t layer = 0;
    float worth = 0;
  };

  size_t index_of(ExpertKey key) const;
  float chance_of(ExpertKey key) const;
  float worth_of(float chance, size_t layer) const;
  std::optional<Victim> cheapest() const;
  ExpertKey evict_from(size_t layer);
  void make_evictable(ExpertKey key);
  void release_pinned();

  size_t layers_;
  size_t experts_;
  size_t slots_;
  size_t size_ = 0;
  size_t current_layer_;
  std::vector<Averages> averages_;                // By index_of().
  std::vector<bool> is_held_;                     // By index_of().
  std::vector<bool> is_needed_;                   // By expert, in the current layer.
  std::vector<ExpertKey> pinned_;                 // Held and needed.
  std::vector<std::vector<Resident>> evictable_;  // A heap for each layer, of all others that are held.
};

}  // namespace millrace

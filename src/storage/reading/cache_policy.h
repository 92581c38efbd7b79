#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "storage/checkpoint/config.h"
#include "storage/formats/usage_counts.h"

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

// Handing an expert down from a GPU slows the link's uploads by about this much of one. The host's cache then takes
// what the GPU's passes over, so the cost counts only if that one is at least as large.
constexpr float gpu_eviction_cost_hits(size_t gpu_slots, size_t host_slots) {
  return host_slots >= gpu_slots ? 0.35F : 0;
}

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

  // Called once for each layer of a pass, before its reads. Until the next call, offer() evicts none of `needed`.
  // `kept_above` are the needed experts that a faster cache, such as a GPU's, holds or has chosen: they leave this
  // cache, and get no slot.
  void observe(size_t layer, std::span<const ExpertDemand> needed, size_t pass_rows,
               std::span<const uint32_t> kept_above = {});
  // Whether a slot is waiting for this missed expert.
  bool has_chosen(ExpertKey key) const { return key.layer == current_layer_ && roles_[key.expert] == Role::kChosen; }
  bool would_admit(ExpertKey key) const;
  // As each missed expert lands, in any order: once all are offered, the same experts are held. An expert that is
  // already held is not admitted again.
  Admission offer(ExpertKey key);
  // For a cache whose evictions take time: a missed expert's chance counts this many hits less against those held.
  void set_eviction_cost(float hits) { eviction_cost_hits_ = hits; }
  // Returns those evicted, which may be any.
  std::vector<ExpertKey> resize(size_t slots);

 private:
  // Moving averages of the share of a pass's rows that needed an expert, from the shortest memory to the longest.
  using Averages = std::array<float, 4>;

  struct Ranked {
    float chance = 0;
    uint32_t expert = 0;

    // The likelier sorts first, so the standard heap has the least likely in front.
    bool operator<(const Ranked& other) const {
      return chance != other.chance ? chance > other.chance : expert > other.expert;
    }
  };

  // Of an expert of the current layer. A chosen one is needed, was missed, and has a slot waiting.
  enum class Role : uint8_t { kUnneeded, kNeeded, kChosen, kKeptAbove };

  size_t index_of(ExpertKey key) const;
  float chance_of(ExpertKey key) const;
  float worth_of(float chance, uint32_t layer) const;
  float newcomers_worth(ExpertKey key) const;
  void rank_residents();
  void choose_among(std::span<const ExpertDemand> needed);
  // Sets aside a free slot, or else that of an expert worth less.
  bool reserve_slot(float worth);
  bool has_free_slot() const { return size_ + reserved_slots_ - leaving_.size() < slots_; }
  // The expert of least worth, if that is below the bound. The second takes it out of its heap.
  std::optional<ExpertKey> find_cheapest(float worth_bound) const;
  std::optional<ExpertKey> take_cheapest(float worth_bound);
  void drop(ExpertKey key);
  void make_evictable(ExpertKey key);
  void cancel_choices();
  void release_pinned();

  uint32_t layers_;
  size_t experts_;
  size_t slots_;
  float eviction_cost_hits_ = 0;
  size_t size_ = 0;
  size_t reserved_slots_ = 0;
  uint32_t current_layer_;
  std::vector<Averages> averages_;  // By index_of().
  std::vector<bool> is_held_;       // By index_of().
  std::vector<Role> roles_;         // By expert.
  std::vector<Ranked> missed_;      // In the current layer.

  // Each held expert is in one of these.
  std::vector<ExpertKey> pinned_;               // Needed by the current layer.
  std::deque<ExpertKey> leaving_;               // Its slot is reserved. The cheapest first.
  std::vector<std::vector<Ranked>> evictable_;  // A heap for each layer.
};

}  // namespace millrace

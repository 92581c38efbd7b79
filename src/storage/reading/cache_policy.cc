#include "storage/reading/cache_policy.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace millrace {
namespace {

// For each moving average: how far one pass pulls it, and its part in an expert's chance.
constexpr std::array<float, 4> kPulls = {0.75F, 1.0F / 4, 1.0F / 32, 1.0F / 512};
constexpr std::array<float, 4> kWeights = {0.35F, 0.2F, 0.2F, 0.25F};

// Keeps the average of an unused expert out of the subnormal numbers, where arithmetic is slow.
constexpr float kLeastShare = 1e-12F;

// The counts of earlier runs get half weight once they cover this many rows.
constexpr double kHalfTrustRows = 512;

}  // namespace

CachePolicy::CachePolicy(const ModelConfig& config, size_t slots, const UsageCounts& earlier_runs)
    : layers_(static_cast<uint32_t>(config.layers())),
      experts_(config.moe.experts),
      slots_(slots),
      current_layer_(layers_ - 1),
      averages_(layers_ * experts_),
      is_held_(layers_ * experts_),
      roles_(experts_),
      evictable_(layers_) {
  require(earlier_runs.layers() == layers_ && earlier_runs.experts() == experts_, "usage counts fit the model");
  // Earlier runs only start the longest average, so this run's routes outweigh them at once and replace them in time.
  for (uint32_t layer = 0; layer < layers_; ++layer) {
    double rows = 0;
    for (uint32_t expert = 0; expert < experts_; ++expert) {
      rows += static_cast<double>(earlier_runs.at(layer, expert)) / static_cast<double>(config.moe.experts_per_token);
    }
    for (uint32_t expert = 0; expert < experts_; ++expert) {
      const double share = static_cast<double>(earlier_runs.at(layer, expert)) / (rows + kHalfTrustRows);
      averages_[index_of({layer, expert})].back() = static_cast<float>(std::min(share, 1.0));
    }
  }
}

void CachePolicy::observe(size_t layer, std::span<const ExpertDemand> needed, size_t pass_rows,
                          std::span<const uint32_t> kept_above) {
  require(layer < layers_, "the cache observes a layer of the model");
  for (const ExpertDemand& demand : needed) {
    require(demand.expert < experts_ && demand.rows >= 1 && demand.rows <= pass_rows, "a demand fits its pass");
  }
  cancel_choices();
  release_pinned();
  current_layer_ = static_cast<uint32_t>(layer);

  // A pass of any width is one step, and an expert counts by its share of the rows. So the many experts that a few
  // rows of a wide pass need gain little, and those that were held lose no more than to one token.
  const std::span<Averages> averages = std::span(averages_).subspan(layer * experts_, experts_);
  for (Averages& expert : averages) {
    for (size_t scale = 0; scale < kPulls.size(); ++scale) {
      expert[scale] = expert[scale] * (1 - kPulls[scale]) + kLeastShare;
    }
  }
  for (const ExpertDemand& demand : needed) {
    const float share = static_cast<float>(demand.rows) / static_cast<float>(pass_rows);
    for (size_t scale = 0; scale < kPulls.size(); ++scale) averages[demand.expert][scale] += kPulls[scale] * share;
    roles_[demand.expert] = Role::kNeeded;
  }
  for (const uint32_t expert : kept_above) roles_.at(expert) = Role::kKeptAbove;

  rank_residents();
  choose_among(needed);
}

bool CachePolicy::would_admit(ExpertKey key) const {
  return !contains(key) && (has_chosen(key) || has_free_slot() || find_cheapest(newcomers_worth(key)));
}

Admission CachePolicy::offer(ExpertKey key) {
  if (contains(key)) return {};
  if (!has_chosen(key) && !reserve_slot(newcomers_worth(key))) return {};

  Admission admission{.admitted = true};
  if (size_ == slots_) {
    admission.evicted = leaving_.front();
    leaving_.pop_front();
    drop(*admission.evicted);
  }
  --reserved_slots_;
  ++size_;
  is_held_[index_of(key)] = true;
  if (key.layer == current_layer_ && roles_[key.expert] != Role::kUnneeded) {
    roles_[key.expert] = Role::kNeeded;
    pinned_.push_back(key);
  } else {
    make_evictable(key);
  }
  return admission;
}

std::vector<ExpertKey> CachePolicy::resize(size_t slots) {
  cancel_choices();
  slots_ = slots;
  std::vector<ExpertKey> evicted;
  if (size_ > slots_) release_pinned();
  while (size_ > slots_) {
    const std::optional<ExpertKey> victim = take_cheapest(std::numeric_limits<float>::infinity());
    if (!victim) break;
    drop(*victim);
    evicted.push_back(*victim);
  }
  return evicted;
}

size_t CachePolicy::index_of(ExpertKey key) const {
  require(key.layer < layers_ && key.expert < experts_, "the cache is asked about an expert of the model");
  return key.layer * experts_ + key.expert;
}

float CachePolicy::chance_of(ExpertKey key) const {
  const Averages& averages = averages_[key.layer * experts_ + key.expert];
  float chance = 0;
  for (size_t scale = 0; scale < kWeights.size(); ++scale) chance += kWeights[scale] * averages[scale];
  return chance;
}

float CachePolicy::worth_of(float chance, uint32_t layer) const {
  const uint32_t layers_to_wait = layer > current_layer_ ? layer - current_layer_ : layer + layers_ - current_layer_;
  return chance / static_cast<float>(layers_to_wait);
}

float CachePolicy::newcomers_worth(ExpertKey key) const {
  return worth_of(chance_of(key) - eviction_cost_hits_, key.layer);
}

void CachePolicy::rank_residents() {
  std::vector<Ranked>& heap = evictable_[current_layer_];
  size_t kept = 0;
  for (const Ranked resident : heap) {
    const ExpertKey key{current_layer_, resident.expert};
    if (roles_[key.expert] == Role::kUnneeded) {
      heap[kept++] = {chance_of(key), key.expert};
    } else if (roles_[key.expert] == Role::kKeptAbove) {
      drop(key);
    } else {
      pinned_.push_back(key);
    }
  }
  heap.resize(kept);
  std::make_heap(heap.begin(), heap.end());
}

// Choosing before the reads, the likeliest first, keeps an expert that merely lands early from taking a better one's
// slot.
void CachePolicy::choose_among(std::span<const ExpertDemand> needed) {
  missed_.clear();
  for (const ExpertDemand& demand : needed) {
    const ExpertKey key{current_layer_, demand.expert};
    if (!contains(key) && roles_[key.expert] != Role::kKeptAbove) missed_.push_back({chance_of(key), key.expert});
  }
  std::sort(missed_.begin(), missed_.end());
  for (const Ranked miss : missed_) {
    if (roles_[miss.expert] == Role::kChosen) continue;
    if (!reserve_slot(newcomers_worth({current_layer_, miss.expert}))) break;
    roles_[miss.expert] = Role::kChosen;
  }
}

bool CachePolicy::reserve_slot(float worth) {
  if (!has_free_slot()) {
    const std::optional<ExpertKey> victim = take_cheapest(worth);
    if (!victim) return false;
    leaving_.push_back(*victim);
  }
  ++reserved_slots_;
  return true;
}

std::optional<ExpertKey> CachePolicy::find_cheapest(float worth_bound) const {
  std::optional<ExpertKey> cheapest;
  for (uint32_t layer = 0; layer < layers_; ++layer) {
    if (evictable_[layer].empty()) continue;
    const Ranked least = evictable_[layer].front();
    const float worth = worth_of(least.chance, layer);
    if (worth >= worth_bound) continue;
    worth_bound = worth;
    cheapest = ExpertKey{layer, least.expert};
  }
  return cheapest;
}

std::optional<ExpertKey> CachePolicy::take_cheapest(float worth_bound) {
  const std::optional<ExpertKey> cheapest = find_cheapest(worth_bound);
  if (cheapest) {
    std::vector<Ranked>& heap = evictable_[cheapest->layer];
    std::pop_heap(heap.begin(), heap.end());
    heap.pop_back();
  }
  return cheapest;
}

void CachePolicy::drop(ExpertKey key) {
  is_held_[index_of(key)] = false;
  --size_;
}

void CachePolicy::make_evictable(ExpertKey key) {
  std::vector<Ranked>& heap = evictable_[key.layer];
  heap.push_back({chance_of(key), key.expert});
  std::push_heap(heap.begin(), heap.end());
}

void CachePolicy::cancel_choices() {
  for (const ExpertKey key : leaving_) make_evictable(key);
  leaving_.clear();
  reserved_slots_ = 0;
  for (const Ranked miss : missed_) {
    if (roles_[miss.expert] == Role::kChosen) roles_[miss.expert] = Role::kNeeded;
  }
}

void CachePolicy::release_pinned() {
  for (const ExpertKey key : pinned_) make_evictable(key);
  pinned_.clear();
  std::fill(roles_.begin(), roles_.end(), Role::kUnneeded);
}

}  // namespace millrace

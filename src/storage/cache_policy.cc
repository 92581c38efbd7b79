#include "storage/cache_policy.h"

#include <algorithm>

#include "base/error.h"

namespace millrace {
namespace {

// For each moving average: how far one pass pulls it, and its part in an expert's chance.
constexpr std::array<float, 4> kPulls = {0.7F, 1.0F / 8, 1.0F / 64, 1.0F / 512};
constexpr std::array<float, 4> kWeights = {0.3F, 0.25F, 0.25F, 0.2F};

// Keeps the average of an unused expert out of the subnormal numbers, where arithmetic is slow.
constexpr float kLeastShare = 1e-12F;

// Earlier runs are believed by half once they have counted this many rows.
constexpr double kHalfTrustRows = 512;

}  // namespace

CachePolicy::CachePolicy(const ModelConfig& config, size_t slots, const UsageCounts& earlier_runs)
    : layers_(config.layers()),
      experts_(config.moe.experts),
      slots_(slots),
      current_layer_(layers_ - 1),
      averages_(layers_ * experts_),
      is_held_(layers_ * experts_),
      is_needed_(experts_),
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

void CachePolicy::observe(size_t layer, std::span<const ExpertDemand> needed, size_t pass_rows) {
  require(layer < layers_, "the cache observes a layer of the model");
  for (const ExpertDemand& demand : needed) {
    require(demand.expert < experts_ && demand.rows >= 1 && demand.rows <= pass_rows, "a demand fits its pass");
  }
  release_pinned();
  current_layer_ = layer;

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
    is_needed_[demand.expert] = true;
  }

  std::vector<Resident>& heap = evictable_[layer];
  size_t kept = 0;
  for (const Resident resident : heap) {
    const ExpertKey key{static_cast<uint32_t>(layer), resident.expert};
    if (is_needed_[key.expert]) {
      pinned_.push_back(key);
    } else {
      heap[kept++] = {chance_of(key), key.expert};
    }
  }
  heap.resize(kept);
  std::make_heap(heap.begin(), heap.end());
}

Admission CachePolicy::offer(ExpertKey key) {
  if (contains(key)) return {};
  Admission admission{.admitted = true};
  if (size_ == slots_) {
    const std::optional<Victim> victim = cheapest();
    if (!victim || victim->worth >= worth_of(chance_of(key), key.layer)) return {};
    admission.evicted = evict_from(victim->layer);
  }
  is_held_[index_of(key)] = true;
  ++size_;
  if (key.layer == current_layer_ && is_needed_[key.expert]) {
    pinned_.push_back(key);
  } else {
    make_evictable(key);
  }
  return admission;
}

std::vector<ExpertKey> CachePolicy::resize(size_t slots) {
  slots_ = slots;
  std::vector<ExpertKey> evicted;
  if (size_ > slots_) release_pinned();
  while (size_ > slots_) {
    if (const std::optional<Victim> victim = cheapest()) evicted.push_back(evict_from(victim->layer));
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

float CachePolicy::worth_of(float chance, size_t layer) const {
  const size_t layers_to_wait = layer > current_layer_ ? layer - current_layer_ : layer + layers_ - current_layer_;
  return chance / static_cast<float>(static_cast<uint32_t>(layers_to_wait));
}

std::optional<CachePolicy::Victim> CachePolicy::cheapest() const {
  std::optional<Victim> victim;
  for (size_t layer = 0; layer < layers_; ++layer) {
    if (evictable_[layer].empty()) continue;
    const float worth = worth_of(evictable_[layer].front().chance, layer);
    if (!victim || worth < victim->worth) victim = Victim{layer, worth};
  }
  return victim;
}

ExpertKey CachePolicy::evict_from(size_t layer) {
  std::vector<Resident>& heap = evictable_[layer];
  const ExpertKey key{static_cast<uint32_t>(layer), heap.front().expert};
  std::pop_heap(heap.begin(), heap.end());
  heap.pop_back();
  is_held_[index_of(key)] = false;
  --size_;
  return key;
}

void CachePolicy::make_evictable(ExpertKey key) {
  std::vector<Resident>& heap = evictable_[key.layer];
  heap.push_back({chance_of(key), key.expert});
  std::push_heap(heap.begin(), heap.end());
}

void CachePolicy::release_pinned() {
  for (const ExpertKey key : pinned_) make_evictable(key);
  pinned_.clear();
  std::fill(is_needed_.begin(), is_needed_.end(), false);
}

}  // namespace millrace

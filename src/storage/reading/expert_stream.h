// The experts' way from the drives to a pass: the cache, reading ahead, and waiting for what is needed now.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "storage/checkpoint/config.h"
#include "storage/formats/usage_counts.h"
#include "storage/reading/cache_policy.h"
#include "storage/reading/range_reader.h"
#include "storage/reading/read_scheduler.h"
#include "storage/reading/stored_model.h"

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

  // Copies the experts out of the slabs that the pool has given up.
  void leave_slabs(const BufferPool& pool);

 private:
  size_t index_of(ExpertKey key) const { return key.layer * experts_per_layer_ + key.expert; }

  size_t experts_per_layer_;
  CachePolicy policy_;
  std::vector<Landed> held_;
};

struct Guess {
  uint32_t expert = 0;
  double chance = 0;  // That the layer will need it.
};

// Learns how far each layer's early routing can be trusted, rank by rank. Layers differ: at the start of a residual
// block it is nearly worthless. Routes and predictions are experts_per_token experts for each row.
class ReadAheadAdvisor {
 public:
  explicit ReadAheadAdvisor(const ModelConfig& config);

  // The predicted experts, likeliest first. Within a row, `predicted` has the surest first.
  std::vector<Guess> advise(size_t layer, std::span<const uint32_t> predicted);
  // Scores the last prediction, at every rank whether it was read or not, if it was for this layer.
  void learn(size_t layer, std::span<const uint32_t> chosen);

 private:
  size_t experts_;
  size_t ranks_;
  std::vector<double> precision_;  // [layer][rank]
  std::vector<double> evidence_;   // [layer]: how many rows those figures rest on.
  std::optional<size_t> predicted_layer_;
  std::vector<uint32_t> predicted_;
};

struct StreamOptions {
  size_t buffers = 64;  // The most experts that are under way or waiting to be taken.
  size_t cache_slots = 0;
  // The most experts to read ahead for a layer. Without one, measured precision and idle time decide.
  std::optional<size_t> read_ahead;
  // For a backend with a Link: the slots through which experts pass on their way in, and those that keep them.
  size_t gpu_buffers = 8;
  size_t gpu_cache_slots = 0;
  // In place of a pool of its own. An earlier stream's saves pinning them again.
  std::optional<BufferPool> pool;
  std::vector<size_t> side_gpu_cache_slots;  // For each further GPU.
};

struct LandedExpert {
  uint32_t expert = 0;
  Landed data;
  bool is_cached = false;  // Otherwise its buffer is one of StreamOptions::buffers.
};

// Brings in the experts that a layer needs, each once and in whatever order they come: from the cache, from reads that
// began on a prediction, or from the drives. Routes and predictions are experts_per_token experts for each row.
class ExpertStream {
 public:
  ExpertStream(const ModelConfig& config, const Catalogue& catalogue, ReadScheduler& scheduler,
               const StreamOptions& options, const UsageCounts& earlier_runs);

  // Starts reading, and drops whatever an earlier request or a wrong prediction left.
  void request(size_t layer, std::span<const uint32_t> chosen);
  // Some of the requested experts, waiting until there is one. Empty once all were taken. See start_reads().
  std::vector<LandedExpert> take_landed(size_t held_buffers = 0);

  // In a group of hosts: the layer's requests and predictions leave out the experts that are not marked.
  void limit_to(size_t layer, std::vector<bool> own) { own_[layer] = std::move(own); }
  bool is_own(size_t layer, uint32_t expert) const { return own_[layer].empty() || own_[layer][expert]; }

  // Withdraws every read that has not begun.
  void drop_requests();

  bool wants_predictions() const { return options_.read_ahead != 0U; }
  // Reads the likeliest of these whenever a drive has nothing better to do. Within a row, the surest comes first.
  void read_ahead(size_t layer, std::span<const uint32_t> predicted);

  // A caller that has a faster cache of its own, `above`, takes the same steps one by one. No expert is then in both
  // caches.

  const Landed* find_cached(ExpertKey key) const { return cache_.find(key); }
  // request(), but for starting the reads. It also lets `above` observe the layer, and returns those that it holds.
  std::vector<uint32_t> prepare(size_t layer, std::span<const uint32_t> chosen, CachePolicy* above);
  // The caller still has `held_buffers` of those that it took and that are not cached.
  void start_reads(size_t held_buffers = 0);
  // Never waits, so it may give none.
  std::vector<LandedExpert> take_at_hand(size_t most);
  bool is_reading() const { return !demanded_.empty(); }
  bool has_more() const { return !cached_.empty() || is_reading() || !unstarted_.empty(); }
  // While is_reading(): until an expert is at hand, or throws why one never will be. See ReadScheduler::wait_for_any().
  void wait(const std::function<bool()>& meanwhile);

  // read_ahead(), but for starting the reads.
  void expect(size_t layer, std::span<const uint32_t> predicted, const CachePolicy* above);
  // The likeliest expected expert that is in memory and has not been shown. It stays, for the request that needs it.
  std::optional<LandedExpert> show_guess();
  bool has_unshown_guesses() const;

  // For an expert that leaves the cache above: `fill` gets a buffer if this one wants it. It may return before the
  // bytes are there, since only the caller will read them.
  void hand_down(ExpertKey key, const std::function<void(const std::shared_ptr<HostMemory>&)>& fill);
  void count(const ReadCounters& more) { counters_ = std::move(counters_) + more; }

  const StreamOptions& options() const { return options_; }
  const CachePolicy& cache_policy() const { return cache_.policy(); }
  const BufferPool& pool() const { return buffers_; }
  // How many buffers the reads and the cache's empty slots may yet take.
  size_t spare_buffers() const { return most_buffers() - cache_.policy().size(); }

  // Between passes. The memory of evicted experts goes back to the system.
  void resize_cache(size_t slots);
  // The same for StreamOptions::buffers. It frees nothing until the next resize_cache().
  void resize_buffers(size_t buffers) { options_.buffers = buffers; }
  // Before the first request, so that no later read waits for fresh pages.
  void take_all_memory() const;

  ReadCounters counters() const;
  // How many rows chose each expert since the last call.
  UsageCounts take_usage();

 private:
  struct Reading {
    uint32_t expert = 0;
    std::shared_ptr<Fetch> fetch;
    double chance = 1;
  };

  // How long the drives had no demand before a layer routed, the last time that it did.
  struct IdleTime {
    size_t pass_rows = 0;
    double seconds = 0;
  };

  size_t most_buffers() const;
  std::vector<ExpertDemand> count_demands(std::span<const uint32_t> chosen) const;
  void settle_guesses(size_t layer, std::vector<uint32_t>& missed);
  void drop_guesses();
  void measure_idle_time(size_t layer, size_t pass_rows);
  size_t experts_in_idle_time(size_t layer, size_t pass_rows, bool must_end) const;
  Reading start(size_t layer, uint32_t expert, Priority priority);
  LandedExpert take(const Reading& reading);

  const ModelConfig& config_;
  const Catalogue& catalogue_;
  ReadScheduler& scheduler_;
  StreamOptions options_;
  BufferPool buffers_;
  ExpertCache cache_;
  ReadAheadAdvisor advisor_;

  std::vector<std::vector<bool>> own_{config_.layers()};
  size_t layer_ = 0;
  std::vector<uint32_t> kept_above_;
  std::deque<LandedExpert> cached_;
  std::deque<uint32_t> unstarted_;
  std::vector<Reading> demanded_;
  ReadScheduler::Status latest_;  // Of the layer's reads.

  size_t guessed_layer_ = 0;
  std::deque<Guess> unstarted_guesses_;
  std::vector<Reading> guessed_;
  size_t guesses_shown_ = 0;          // Of `guessed_`, from its start.
  std::deque<Guess> cached_guesses_;  // Not yet shown.
  std::vector<IdleTime> idle_times_;
  double idle_start_seconds_ = 0;

  ReadCounters counters_;
  UsageCounts usage_;
};

// All that reads one model from one set of drives. The model and the cancellation must outlive it.
struct WeightStore {
  WeightStore(const StoredModel& model, std::shared_ptr<const WeightMap> weight_map,
              std::vector<std::unique_ptr<Drive>> drives, const Cancellation& cancellation,
              const SchedulerOptions& scheduling, const StreamOptions& streaming, const UsageCounts& earlier_runs)
      : map(std::move(weight_map)),
        scheduler(*map, std::move(drives), cancellation, scheduling),
        ranges(scheduler),
        experts(model.config, model.catalogue, scheduler, streaming, earlier_runs),
        earlier_usage(earlier_runs) {}

  std::shared_ptr<const WeightMap> map;
  ReadScheduler scheduler;
  RangeReader ranges;
  ExpertStream experts;
  UsageCounts earlier_usage;
};

}  // namespace millrace

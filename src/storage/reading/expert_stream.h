#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "storage/reading/expert_cache.h"
#include "storage/reading/read_ahead_advisor.h"
#include "storage/reading/read_scheduler.h"

namespace millrace {

struct StreamOptions {
  size_t buffers = 64;  // The most experts that are under way or waiting to be taken.
  size_t cache_slots = 0;
  // The most experts to read ahead for a layer. Without one, measured precision and idle time decide.
  std::optional<size_t> read_ahead;
  // For a backend with a Link: the slots through which experts pass on their way in, and those that keep them.
  size_t gpu_buffers = 8;
  size_t gpu_cache_slots = 0;
  // An earlier stream's buffers, which saves pinning them again.
  std::optional<BufferPool> pool;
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
  // Some of the requested experts, waiting until there is one. Empty once all were taken.
  std::vector<LandedExpert> take_landed();

  // Withdraws every read that has not begun.
  void drop_requests();

  bool wants_predictions() const { return options_.read_ahead != 0U; }
  // Reads the likeliest of these whenever a drive has nothing better to do. Within a row, the surest comes first.
  void read_ahead(size_t layer, std::span<const uint32_t> predicted);

  // A caller with a cache of its own, `above`, takes the same steps one by one. No expert is then in both caches.

  const Landed* find_cached(ExpertKey key) const { return cache_.find(key); }
  // request(), but for starting the reads. It also lets `above` observe the layer, and returns those that it holds.
  std::vector<uint32_t> prepare(size_t layer, std::span<const uint32_t> chosen, CachePolicy* above);
  // The caller still has `lent_buffers` of those that it took and that are not cached.
  void start_reads(size_t lent_buffers = 0);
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
  struct Lull {
    size_t pass_rows = 0;
    double seconds = 0;
  };

  size_t most_buffers() const;
  std::vector<ExpertDemand> count_demands(std::span<const uint32_t> chosen) const;
  void settle_guesses(size_t layer, std::vector<uint32_t>& missed);
  void drop_guesses();
  void measure_lull(size_t layer, size_t pass_rows);
  size_t experts_per_lull(size_t layer, size_t pass_rows) const;
  Reading start(size_t layer, uint32_t expert, Priority priority);
  LandedExpert take(const Reading& reading);

  const ModelConfig& config_;
  const Catalogue& catalogue_;
  ReadScheduler& scheduler_;
  StreamOptions options_;
  BufferPool buffers_;
  ExpertCache cache_;
  ReadAheadAdvisor advisor_;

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
  std::vector<Lull> lulls_;
  double lull_start_seconds_ = 0;

  ReadCounters counters_;
  UsageCounts usage_;
};

}  // namespace millrace

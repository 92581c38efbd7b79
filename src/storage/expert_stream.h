#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "storage/expert_cache.h"
#include "storage/read_ahead_advisor.h"
#include "storage/read_scheduler.h"

namespace millrace {

struct StreamOptions {
  size_t buffers = 64;  // The most experts that are under way or waiting to be taken.
  size_t cache_slots = 0;
  // The most experts to read ahead for a layer. Without one, measured precision and idle time decide.
  std::optional<size_t> read_ahead;
};

struct LandedExpert {
  uint32_t expert = 0;
  Landed data;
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

  bool wants_predictions() const { return options_.read_ahead != 0U; }
  // Reads the likeliest of these whenever a drive has nothing better to do. Within a row, the surest comes first.
  void read_ahead(size_t layer, std::span<const uint32_t> predicted);

  // Between passes. The memory of evicted experts goes back to the system.
  void resize_cache(size_t slots);
  // Before the first request, so that no later read waits for fresh pages.
  void take_all_memory() const;

  ReadCounters counters() const;
  // How many rows chose each expert since the last call.
  UsageCounts take_usage();

 private:
  struct Reading {
    uint32_t expert = 0;
    std::shared_ptr<Fetch> fetch;
  };

  // How long the drives had no demand before a layer routed, the last time that it did.
  struct Lull {
    size_t pass_rows = 0;
    double seconds = 0;
  };

  std::vector<ExpertDemand> count_demands(std::span<const uint32_t> chosen) const;
  void settle_guesses(size_t layer, std::vector<uint32_t>& missed);
  void measure_lull(size_t layer, size_t pass_rows);
  size_t experts_per_lull(size_t layer, size_t pass_rows) const;
  void start_reads();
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
  std::vector<LandedExpert> cached_;
  std::deque<uint32_t> unstarted_;
  std::vector<Reading> demanded_;
  ReadScheduler::Status latest_;  // Of the layer's reads.

  size_t guessed_layer_ = 0;
  std::deque<Guess> unstarted_guesses_;
  std::vector<Reading> guessed_;
  std::vector<Lull> lulls_;
  double lull_start_seconds_ = 0;

  ReadCounters counters_;
  UsageCounts usage_;
};

}  // namespace millrace

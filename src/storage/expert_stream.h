#pragma once

#include <deque>
#include <vector>

#include "storage/read_scheduler.h"

namespace millrace {

struct LandedExpert {
  uint32_t expert = 0;
  Landed data;
};

struct ExpertCounters {
  uint64_t bytes_read = 0;
  double wait_seconds = 0;
};

// Brings in the experts that a layer needs, each once, in whatever order the drives deliver them.
class ExpertStream {
 public:
  // At most `buffer_count` experts are under way or waiting to be taken.
  ExpertStream(ReadScheduler& scheduler, const Catalogue& catalogue, uint64_t expert_bytes, size_t buffer_count);

  // Starts reading, and drops whatever an earlier request left.
  void request(size_t layer, std::span<const uint32_t> experts);
  // Some of the requested experts, waiting until there is one. Empty once all were taken.
  std::vector<LandedExpert> take_landed();

  const ExpertCounters& counters() const { return counters_; }

 private:
  void start_reads();

  ReadScheduler& scheduler_;
  const Catalogue& catalogue_;
  BufferPool buffers_;
  size_t buffer_count_;

  size_t layer_ = 0;
  std::deque<uint32_t> unstarted_;
  std::vector<uint32_t> started_;
  std::vector<std::shared_ptr<Fetch>> fetches_;  // One for each of started_.
  ExpertCounters counters_;
};

}  // namespace millrace

#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/cancellation.h"
#include "base/progress.h"
#include "base/timeline.h"
#include "base/work_queue.h"
#include "storage/drives/drive.h"
#include "storage/reading/fetch.h"
#include "storage/reading/read_counters.h"

namespace millrace {

struct SchedulerOptions {
  Notice notice;
  std::shared_ptr<Timeline> timeline;
  // A read that is overdue by this long, and by several times what it should take, is tried elsewhere too.
  double straggler_seconds = 0.05;
  // A straggler that is waited for this long has failed. A sleeping hard disk needs about half of it to wake.
  double hung_seconds = 30;
};

class ReadDispatcher;

// The one way to get a weight's bytes: from whichever homes will deliver first, checked, and from another home if one
// fails. One thread calls it; the drives' threads keep it moving.
class ReadScheduler {
 public:
  // `drives` has one entry for each of the map's.
  ReadScheduler(const WeightMap& map, std::vector<std::unique_ptr<Drive>> drives, const Cancellation& cancellation,
                const SchedulerOptions& options = {});
  ~ReadScheduler();

  // The buffer that a whole weight of this size needs, once widened to pages.
  static size_t buffer_bytes_for(uint64_t weight_bytes) { return round_up(weight_bytes, kPageBytes) + kPageBytes; }

  // `name` is for errors: "expert 7 of layer 3". Dropping the result withdraws the reads that have not begun.
  std::shared_ptr<Fetch> start(const ShardRange& range, std::string name, const BufferPool& buffers,
                               Priority priority = Priority::kDemand);
  // Makes demands of these fetches, and plans anew without those that were dropped.
  void promote(std::span<const std::shared_ptr<Fetch>> fetches);

  struct Status {
    bool ended = false;
    uint64_t bytes_begun = 0;
    uint32_t last_drive = 0;  // The one that delivered the latest piece, and when.
    double last_seconds = 0;
    uint64_t bytes_landed = 0;  // As stored, so fewer than the range has if its scales are packed.
  };
  Status status_of(const Fetch& fetch) const;

  // Until one of them has ended. Throws Cancelled. Before it sleeps, it calls `meanwhile` until that returns false.
  void wait_for_any(std::span<const std::shared_ptr<Fetch>> fetches, const std::function<bool()>& meanwhile = {});
  // Waits, and throws the Error of a fetch that failed.
  Landed finish(const std::shared_ptr<Fetch>& fetch);

  std::string_view method(size_t drive) const { return drives_[drive]->method(); }
  // The drives' summed rate, as learned.
  double bytes_per_second() const;
  double wait_seconds() const { return wait_seconds_; }
  std::vector<DriveCounters> drive_counters() const;

 private:
  void tell(const std::vector<std::string>& notices) const;

  const WeightMap& map_;
  const Cancellation& cancellation_;
  SchedulerOptions options_;
  WorkQueue checkers_;
  std::vector<std::unique_ptr<Drive>> drives_;
  std::shared_ptr<ReadDispatcher> dispatcher_;  // Shared with the reads in flight.
  double wait_seconds_ = 0;
};

// The best drive for each of the map's.
std::vector<std::unique_ptr<Drive>> make_drives(const WeightMap& map);

}  // namespace millrace

// Reading a weight from whichever drives deliver its extents soonest.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/cancellation.h"
#include "base/progress.h"
#include "base/threads.h"
#include "base/timeline.h"
#include "storage/drives/drive.h"
#include "storage/formats/weight_map.h"
#include "storage/reading/buffer_pool.h"
#include "storage/reading/read_counters.h"

namespace millrace {

enum class Priority : uint8_t {
  kDemand,  // A pass is waiting for it.
  kLikely,  // Read ahead, and almost sure to be needed.
  kGuess,   // Read ahead, with so little in flight that a wrong guess delays nobody for long.
};

// Bytes that were read and checked, and the buffer that holds them. No drive writes to it any more.
struct Landed {
  std::shared_ptr<const HostMemory> buffer;
  std::span<const std::byte> bytes;
};

// The reading of one range. Only the scheduler looks inside, and under its lock.
struct Fetch {
  // What has happened to an extent at one of its homes.
  struct Tries {
    uint8_t failures = 0;
    bool under_way = false;
  };

  struct Piece {
    Extent extent;
    std::vector<Tries> tries;  // One for each home.
    bool wanted = true;        // It needs a read that has not been started.
    bool landed = false;
    // A drive may still write to its part of the buffer, so another read of it must go elsewhere.
    bool buffer_in_use = false;
    std::shared_ptr<HostMemory> landed_aside;  // Where it is, if not in the buffer.
    ReadFailure last_fault;

    uint64_t stored_bytes(size_t home) const {
      return extent.homes[home].packed_bytes > 0 ? extent.homes[home].packed_bytes : extent.size_bytes;
    }
    // Direct reads are whole pages.
    uint64_t lead_bytes() const { return extent.shard_offset % kPageBytes; }
    uint64_t read_bytes(size_t home) const { return round_up(lead_bytes() + stored_bytes(home), kPageBytes); }
    uint64_t buffer_bytes() const { return round_up(lead_bytes() + extent.size_bytes, kPageBytes); }
    bool is_under_way() const;
  };

  Fetch(const ShardRange& wanted_range, std::string weight_name, std::vector<Extent> extents, BufferPool pool,
        Priority first_priority, const std::optional<InPlaceMemory>& in_place = std::nullopt);

  // Needs no lock, so a caller can poll it without holding up the drives.
  bool has_landed() const { return missing == 0; }
  bool ended() const { return missing == 0 || !failure.message.empty(); }
  // Memory that a read lands in place in holds the extent expanded, so a packed copy is read and checked elsewhere.
  bool is_only_checked(const Home& home) const { return in_place_offset && home.packed_bytes > 0; }
  // Where a piece's pages belong.
  size_t buffer_offset(const Piece& piece) const;
  // Brings the pieces together once all have landed, in a new buffer if a straggler still holds the first.
  Landed assemble();

  ShardRange range;
  std::string name;
  Priority priority;
  BufferPool buffers;
  std::shared_ptr<HostMemory> buffer;
  std::optional<uint64_t> in_place_offset;  // If the buffer is an emulated drive's own memory.
  std::vector<Piece> pieces;
  std::atomic<size_t> missing;
  ReadFailure failure;

  uint64_t bytes_begun = 0;  // Both as stored.
  uint64_t bytes_landed = 0;
  uint32_t last_drive = 0;  // The one that delivered the last piece, and when.
  double last_seconds = 0;
};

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

  // Whether it lies in a file of its own, so that a read of it cannot be given up halfway.
  bool is_one_long_read(const ShardRange& range) const {
    return range.size_bytes > kMaxExtentBytes && map_.extents_of(range).size() == 1;
  }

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
  // The checks of what has been read, which threads that compute may help with.
  const std::shared_ptr<PostedJobs>& checks() const { return checkers_.jobs(); }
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

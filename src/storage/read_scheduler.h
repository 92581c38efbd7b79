#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/cancellation.h"
#include "storage/buffer_pool.h"
#include "storage/drive.h"
#include "storage/weight_map.h"

namespace millrace {

// Bytes that were read, and the buffer that holds them.
struct Landed {
  std::shared_ptr<const HostMemory> buffer;
  std::span<const std::byte> bytes;
};

// A read of one range, under way or ended.
struct Fetch;

// The one way to get a weight's bytes. One thread calls it; the drives' threads keep it moving.
class ReadScheduler {
 public:
  // `drives` has one entry for each of the map's.
  ReadScheduler(const WeightMap& map, std::vector<std::unique_ptr<Drive>> drives, const Cancellation& cancellation);
  ~ReadScheduler();

  // The buffer that a range of this size needs, once widened to whole pages.
  static size_t buffer_bytes_for(uint64_t range_bytes) { return round_up(range_bytes, kPageBytes) + kPageBytes; }

  std::string_view method(size_t drive) const { return drives_[drive]->method(); }

  // `name` is for errors: "expert 7 of layer 3". Dropping the result withdraws the reads that have not begun.
  std::shared_ptr<Fetch> start(const ShardRange& range, std::string name, const BufferPool& buffers);
  bool has_ended(const Fetch& fetch) const;
  // Until one of them has ended. Throws Cancelled.
  void wait_for_any(std::span<const std::shared_ptr<Fetch>> fetches) const;
  // Waits, and throws the Error of a fetch that failed.
  Landed finish(const std::shared_ptr<Fetch>& fetch) const;

 private:
  class Core;

  const WeightMap& map_;
  const Cancellation& cancellation_;
  std::vector<std::unique_ptr<Drive>> drives_;
  std::shared_ptr<Core> core_;  // Shared with the reads in flight.
};

// The best drive for each of the map's.
std::vector<std::unique_ptr<Drive>> make_drives(const WeightMap& map);

}  // namespace millrace

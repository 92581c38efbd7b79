// Extents are the pieces in which weights are read, checked and placed. This cuts shards into them, and reads them in
// bulk.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/host_memory.h"
#include "base/progress.h"
#include "base/threads.h"
#include "base/units.h"
#include "storage/checkpoint/catalogue.h"

namespace millrace {

// The indices from `first` up to, but not including, `end`.
struct IndexRange {
  size_t first = 0;
  size_t end = 0;

  size_t size() const { return end - first; }
};

// A weight, or the bytes between two weights: a header, or tensors that Millrace ignores.
struct ShardSegment {
  enum class Kind : uint8_t { kFiller, kTrunk, kExpert };

  ShardRange range;
  Kind kind = Kind::kFiller;
  uint32_t layer = 0;   // Of an expert.
  uint32_t expert = 0;  // Of an expert.
  IndexRange extents;
};

// The whole pages that hold a range, which is the room that it takes on a drive.
inline uint64_t paged_bytes(const ShardRange& range) {
  return round_up(range.offset % kPageBytes + range.size_bytes, kPageBytes);
}

// Small enough that every expert spreads over all drives.
uint64_t extent_bytes_for(const Catalogue& catalogue);

// Cuts every byte of the shards that hold weights into extents, numbered in file order. Stored formats depend on it.
class ExtentGrid {
 public:
  // Throws an Error if the weights overlap or leave their shards.
  ExtentGrid(const Catalogue& catalogue, uint64_t extent_bytes);
  explicit ExtentGrid(const Catalogue& catalogue) : ExtentGrid(catalogue, extent_bytes_for(catalogue)) {}

  uint64_t extent_bytes() const { return extent_bytes_; }
  size_t size() const { return segments_.empty() ? 0 : segments_.back().extents.end; }
  // The paged_bytes() of all extents.
  uint64_t total_bytes() const { return total_bytes_; }
  const std::vector<ShardSegment>& segments() const { return segments_; }

  // Empty for a shard without weights.
  IndexRange extents_of_shard(size_t shard) const { return shards_.at(shard); }
  // For a range within one segment.
  IndexRange extents_of(const ShardRange& range) const;
  const ShardSegment& segment_of(size_t extent) const;
  ShardRange range_of(size_t extent) const { return range_of(segment_of(extent), extent); }
  ShardRange range_of(const ShardSegment& segment, size_t extent) const;

  // Calls visit(extent, range) for each, in order.
  template <typename Visit>
  void for_each(Visit visit) const {
    for (const ShardSegment& segment : segments_) {
      for (size_t extent = segment.extents.first; extent < segment.extents.end; ++extent) {
        visit(extent, range_of(segment, extent));
      }
    }
  }

 private:
  void append(ShardSegment segment);

  uint64_t extent_bytes_;
  uint64_t total_bytes_ = 0;
  std::vector<ShardSegment> segments_;
  std::vector<IndexRange> shards_;
};

// For messages: "expert 7 of layer 3".
std::string name_of(const ShardSegment& segment, const Catalogue& catalogue);

// Reading extents for bulk work, which needs no scheduling: indexing, copying and verifying.

// Holds any extent's pages.
HostMemory make_extent_buffer();

// Reads the whole pages around these bytes to the start of `buffer`, and returns the bytes.
std::span<const std::byte> read_extent(const File& file, uint64_t offset, uint64_t size_bytes,
                                       const HostMemory& buffer);

// Nothing if the read fails. A copy of `packed_bytes`, if that is not 0, is first expanded in the buffer.
std::optional<uint64_t> try_checksum(const File& file, uint64_t offset, uint64_t size_bytes, const HostMemory& buffer,
                                     uint32_t packed_bytes = 0);

// Has the threads that write to one file take turns, so that it grows in order.
class WriteOrder {
 public:
  // Waits until all earlier turns, counted from 0, are taken. After give_up() it does not call `write`.
  void take_turn(size_t turn, const std::function<void()>& write);
  // For a thread that fails before its turn.
  void give_up();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t next_turn_ = 0;
  bool has_given_up_ = false;
};

// Enough reads at once for a fast SSD. They start in order, which a spinning disk needs.
inline constexpr size_t kBulkThreads = 32;

class BulkWorkers {
 public:
  // Returns the bytes of progress that it made.
  using Task = std::function<uint64_t(size_t index, const HostMemory& buffer)>;

  // The tasks of all rounds add up to `total_bytes`.
  BulkWorkers(uint64_t total_bytes, ByteProgress progress, size_t threads = kBulkThreads);

  void for_each(IndexRange indices, const Task& task);

 private:
  uint64_t total_bytes_;
  std::atomic<uint64_t> done_bytes_ = 0;
  ByteProgress progress_;
  std::vector<HostMemory> buffers_;
  ThreadPool pool_;
};

}  // namespace millrace

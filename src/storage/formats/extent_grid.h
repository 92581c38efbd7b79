#pragma once

#include <string>
#include <vector>

#include "base/host_memory.h"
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

}  // namespace millrace

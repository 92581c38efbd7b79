#pragma once

#include <vector>

#include "storage/formats/extent_grid.h"

namespace millrace {

// For each extent, its size after pack_scales(), or 0 for one that is stored as in its shard.
class PackedSizes {
 public:
  uint32_t operator[](size_t extent) const { return extent < bytes_.size() ? bytes_[extent] : 0; }

  void set(size_t extent, uint32_t packed_bytes) {
    if (packed_bytes == (*this)[extent]) return;
    if (extent >= bytes_.size()) bytes_.resize(extent + 1);
    bytes_[extent] = packed_bytes;
    while (!bytes_.empty() && bytes_.back() == 0) bytes_.pop_back();
  }

  // The extent's range, cut to the size that it has on a drive.
  ShardRange stored(size_t extent, ShardRange range) const {
    if ((*this)[extent] > 0) range.size_bytes = bytes_[extent];
    return range;
  }

  // The room that one copy takes on drives.
  uint64_t room_for(const ExtentGrid& grid, const ShardSegment& segment) const {
    uint64_t bytes = 0;
    for (size_t extent = segment.extents.first; extent < segment.extents.end; ++extent) {
      bytes += paged_bytes(stored(extent, grid.range_of(segment, extent)));
    }
    return bytes;
  }
  uint64_t room_for(const ExtentGrid& grid) const {
    uint64_t bytes = 0;
    for (const ShardSegment& segment : grid.segments()) bytes += room_for(grid, segment);
    return bytes;
  }

  bool operator==(const PackedSizes&) const = default;

 private:
  std::vector<uint32_t> bytes_;  // It never ends in 0, so it takes no memory where nothing is packed.
};

}  // namespace millrace

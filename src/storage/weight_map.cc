#include "storage/weight_map.h"

#include <algorithm>

#include "base/host_memory.h"

namespace millrace {

WeightMap::WeightMap(const std::filesystem::path& model_root, const Catalogue& catalogue)
    : drives_{{model_root.native(), true}} {
  for (const Shard& shard : catalogue.shards) {
    shards_.push_back({0, std::make_shared<File>(File::open_uncached(model_root / shard.file_name)), 0});
    drives_[0].bypasses_cache &= shards_.back().file->bypasses_cache();
  }
}

std::vector<Extent> WeightMap::extents_of(const ShardRange& range) const {
  std::vector<Extent> extents;
  const uint64_t end = range.offset + range.size_bytes;
  for (uint64_t offset = range.offset; offset < end; offset += extents.back().size_bytes) {
    const uint64_t size_bytes = std::min(end, round_down(offset, kPageBytes) + kMaxExtentBytes) - offset;
    extents.push_back({offset, size_bytes, {{0, shards_.at(range.shard).file, offset}}});
  }
  return extents;
}

}  // namespace millrace

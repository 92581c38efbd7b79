#include "install/doctor/extent_audit.h"

#include <algorithm>

#include "storage/formats/extent_io.h"

namespace millrace {

bool is_sound(const Extent& extent, const Home& home, const HostMemory& buffer) {
  return home.file &&
         try_checksum(*home.file, home.offset, extent.size_bytes, buffer, home.packed_bytes) == extent.checksum;
}

FilePlace DamagedCopy::place() const {
  const Home& copy = extent.homes[home];
  const FilePlace plain{copy.file->path(), copy.offset};
  return copy.file->source() != nullptr ? copy.file->source()->place_of(copy.offset).value_or(plain) : plain;
}

ExtentAudit audit_ranges(const StoredModel& model, std::span<const ShardRange> ranges, const ByteProgress& progress) {
  ExtentAudit audit{.is_unchecked = std::vector<bool>(model.catalogue.shards.size())};
  std::mutex mutex;
  uint64_t total_bytes = 0;
  for (const ShardRange& range : ranges) total_bytes += range.size_bytes;
  BulkWorkers(total_bytes, progress).for_each({0, ranges.size()}, [&](size_t index, const HostMemory& buffer) {
    const ShardRange& range = ranges[index];
    for (const Extent& extent : model.map->extents_of(range)) {
      for (size_t home = 0; home < extent.homes.size(); ++home) {
        if (model.map->drives()[extent.homes[home].drive].kind > DriveKind::kLoose) continue;
        const Home& copy = extent.homes[home];
        const bool is_damaged = extent.checksum && !is_sound(extent, copy, buffer);
        // From now on it is known what these bytes should be.
        if (extent.witness)
          extent.witness->see(extent.number, read_extent(*copy.file, copy.offset, extent.size_bytes, buffer));
        const std::lock_guard lock(mutex);
        if (is_damaged) audit.damage.push_back({range, extent, home});
        if (extent.checksum)
          audit.checked_bytes += extent.size_bytes;
        else
          audit.is_unchecked[range.shard] = true;
      }
    }
    return range.size_bytes;
  });
  return audit;
}

}  // namespace millrace

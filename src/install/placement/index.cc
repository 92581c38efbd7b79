#include "base/checksum.h"
#include "base/error.h"
#include "install/placement/place.h"
#include "storage/formats/locks.h"
#include "storage/inventory/learned_checksums.h"

namespace millrace {
namespace {

std::vector<size_t> unchecked_extents(const Inventory& inventory, const Checksums& checksums, size_t shard) {
  std::vector<size_t> extents;
  const std::optional<File>& file = inventory.sources[shard].file;
  if (!file) return extents;
  for (const ShardSegment* segment : unchecked_segments(inventory.manifest.grid, checksums, shard, *file)) {
    for (size_t extent = segment->extents.first; extent < segment->extents.end; ++extent) extents.push_back(extent);
  }
  return extents;
}

uint64_t unchecked_bytes(const Inventory& inventory, const Checksums& checksums) {
  uint64_t bytes = 0;
  for (size_t shard = 0; shard < inventory.sources.size(); ++shard) {
    for (const size_t extent : unchecked_extents(inventory, checksums, shard)) {
      bytes += inventory.manifest.grid.range_of(extent).size_bytes;
    }
  }
  return bytes;
}

}  // namespace

uint64_t index_shards(const std::filesystem::path& model_root, DiskAccess& disk, const ByteProgress& progress,
                      const Notice& notice) {
  Inventory inventory = take_inventory(model_root, {.progress = progress});
  Manifest& manifest = inventory.manifest;
  if (inventory.is_placed) {
    if (manifest.settled || manifest.checksums.knows({0, manifest.grid.size()})) return 0;
    fail("the placement of {} is unfinished; run millrace place again, which also makes the checksums",
         quote_path(model_root));
  }
  if (inventory.has_stale_placement) inventory.fail_stale();
  const uint64_t new_bytes =
      unchecked_bytes(inventory, load_checksum_table(inventory.shards, manifest.catalogue, manifest.grid).checksums);
  if (new_bytes == 0) return 0;

  const File lock = lock_for_writing(model_root);
  if (notice && !inventory.table_fault.empty())
    notice(inventory.table_fault + "; the shards are taken as they are now");
  gather_checksums(inventory, notice, progress, true);
  const auto save = [&] {
    disk.replace(model_root / kChecksumTableName,
                 encode_checksum_table(manifest.catalogue, manifest.grid, manifest.checksums));
  };
  const uint64_t unread_bytes = unchecked_bytes(inventory, manifest.checksums);
  if (unread_bytes == 0) save();
  BulkWorkers workers(unread_bytes, progress);
  for (size_t shard = 0; shard < inventory.sources.size(); ++shard) {
    const std::vector<size_t> extents = unchecked_extents(inventory, manifest.checksums, shard);
    const std::optional<File>& file = inventory.sources[shard].file;
    if (!file || extents.empty()) continue;
    workers.for_each({0, extents.size()}, [&](size_t index, const HostMemory& buffer) {
      const ShardRange range = manifest.grid.range_of(extents[index]);
      const uint64_t checksum = checksum_of(read_extent(*file, range.offset, range.size_bytes, buffer));
      // A weight of which only a part was read before keeps that part's checksums.
      uint64_t& known = manifest.checksums.extents[extents[index]];
      if (known == kUnknownChecksum) known = checksum;
      return range.size_bytes;
    });
    save();
  }
  return new_bytes;
}

}  // namespace millrace

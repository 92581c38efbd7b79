#include "base/checksum.h"
#include "base/error.h"
#include "checkpoint/model_folder.h"
#include "storage/placement/locks.h"
#include "storage/placement/manifest.h"
#include "storage/placement/place.h"

namespace millrace {
namespace {

bool is_placed(const std::filesystem::path& root, const ModelConfig& config) {
  if (is_absent(root / kManifestName)) return false;
  const Manifest manifest = read_manifest(root / kManifestName);
  if (is_superseded(manifest, root, config)) return false;
  if (manifest.settled || manifest.checksums.knows({0, manifest.grid.size()})) return true;
  fail("the placement of {} is unfinished; run millrace place again, which also makes the checksums", quote_path(root));
}

}  // namespace

uint64_t index_shards(const std::filesystem::path& model_root, DiskAccess& disk, const ByteProgress& progress,
                      const Notice& notice) {
  const ModelConfig config = read_config(model_root);
  if (is_placed(model_root, config)) return 0;
  const ShardFolder folder(model_root);
  const Catalogue catalogue = read_catalogue(folder, config);
  const ExtentGrid grid(catalogue);
  LoadedTable table = load_checksum_table(folder, catalogue, grid);
  Checksums& checksums = table.checksums;

  std::map<size_t, std::vector<size_t>> unchecked;  // Extents, by shard.
  uint64_t total_bytes = 0;
  for (size_t shard = 0; shard < catalogue.shards.size(); ++shard) {
    const File file = folder.open(catalogue.shards[shard].file_name);
    for (const ShardSegment* segment : unchecked_segments(grid, checksums, shard, file)) {
      for (size_t extent = segment->extents.first; extent < segment->extents.end; ++extent) {
        unchecked[shard].push_back(extent);
      }
      total_bytes += segment->range.size_bytes;
    }
  }
  if (unchecked.empty()) return 0;
  const File lock = lock_for_writing(model_root);
  if (notice && !table.fault.empty()) notice(table.fault + "; the shards are taken as they are now");

  BulkWorkers workers(total_bytes, progress);
  for (const auto& entry : unchecked) {
    const std::vector<size_t>& extents = entry.second;
    const File file = folder.open_uncached(catalogue.shards[entry.first].file_name);
    checksums.headers[entry.first] = header_checksum(folder.open(catalogue.shards[entry.first].file_name));
    workers.for_each({0, extents.size()}, [&](size_t index, const HostMemory& buffer) {
      const ShardRange range = grid.range_of(extents[index]);
      checksums.extents[extents[index]] = checksum_of(read_extent(file, range.offset, range.size_bytes, buffer));
      return range.size_bytes;
    });
    disk.replace(model_root / kChecksumTableName, encode_checksum_table(catalogue, grid, checksums));
  }
  return total_bytes;
}

}  // namespace millrace

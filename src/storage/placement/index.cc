#include "base/error.h"
#include "checkpoint/model_folder.h"
#include "storage/checksum.h"
#include "storage/placement/locks.h"
#include "storage/placement/manifest.h"
#include "storage/placement/place.h"

namespace millrace {
namespace {

bool is_placed(const std::filesystem::path& root, const ModelConfig& config) {
  if (is_absent(root / kManifestName)) return false;
  const Manifest manifest = read_manifest(root / kManifestName);
  if (is_superseded(manifest, root, config)) return false;
  if (manifest.checksums.knows({0, manifest.grid.size()})) return true;
  fail("the placement of {} is unfinished; run millrace place again, which also makes the checksums", quote_path(root));
}

}  // namespace

uint64_t index_shards(const std::filesystem::path& model_root, DiskAccess& disk, const ByteProgress& progress,
                      const Notice& notice) {
  const ModelConfig config = read_config(model_root);
  if (is_placed(model_root, config)) return 0;
  const Catalogue catalogue = read_catalogue(model_root, config);
  const ExtentGrid grid(catalogue);
  LoadedTable table = load_checksum_table(model_root, catalogue, grid);
  Checksums& checksums = table.checksums;

  std::vector<size_t> shards;
  uint64_t total_bytes = 0;
  for (size_t shard = 0; shard < catalogue.shards.size(); ++shard) {
    if (checksums.knows(grid.extents_of_shard(shard))) continue;
    shards.push_back(shard);
    total_bytes += catalogue.shards[shard].size_bytes;
  }
  if (shards.empty()) return 0;
  const File lock = lock_for_writing(model_root);
  if (notice && !table.fault.empty()) notice(table.fault + "; the shards are taken as they are now");

  BulkWorkers workers(total_bytes, progress);
  for (const size_t shard : shards) {
    const File file = File::open_uncached(model_root / catalogue.shards[shard].file_name);
    checksums.headers[shard] = header_checksum(file.path());
    workers.for_each(grid.extents_of_shard(shard), [&](size_t extent, const HostMemory& buffer) {
      const ShardRange range = grid.range_of(extent);
      checksums.extents[extent] = checksum_of(read_extent(file, range.offset, range.size_bytes, buffer));
      return range.size_bytes;
    });
    disk.replace(model_root / kChecksumTableName, encode_checksum_table(catalogue, grid, checksums));
  }
  return total_bytes;
}

}  // namespace millrace

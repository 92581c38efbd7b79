#include "base/error.h"
#include "install/placement/place.h"
#include "install/placement/placement_files.h"
#include "install/placement/reservation.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/locks.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// Returns the name of a weight that is wrong, or nothing. Half of the shard's bytes are its progress.
std::string find_damage(const Manifest& manifest, size_t shard, const File& file, BulkWorkers& workers) {
  constexpr size_t kNone = std::numeric_limits<size_t>::max();
  std::atomic<size_t> damaged = kNone;
  workers.for_each(manifest.grid.extents_of_shard(shard), [&](size_t extent, const HostMemory& buffer) {
    const ShardRange range = manifest.grid.range_of(extent);
    const uint64_t known = manifest.checksums.extents[extent];
    if (known != kUnknownChecksum && try_checksum(file, range.offset, range.size_bytes, buffer) != known) {
      damaged = extent;
    }
    return range.size_bytes / 2;
  });
  return damaged == kNone ? "" : name_of(manifest.grid.segment_of(damaged), manifest.catalogue);
}

void rebuild_shard(PlacementFiles& files, size_t shard, BulkWorkers& workers) {
  const Manifest& manifest = files.manifest;
  PendingFile pending(files.disk, files.shard_path(shard));
  const File& file = pending.file();
  const fs::path partial = file.path();
  const bool grows_in_order = !files.disk.can_have_holes(file);
  if (!grows_in_order) files.disk.resize(file, manifest.catalogue.shards[shard].size_bytes);
  const IndexRange extents = manifest.grid.extents_of_shard(shard);
  WriteOrder order;
  workers.for_each(extents, [&](size_t extent, const HostMemory& buffer) {
    const ShardRange range = manifest.grid.range_of(extent);
    try {
      const std::span<const std::byte> bytes = files.read_good_copy(extent, buffer).bytes;
      const auto write = [&] { pending.write(range.offset, bytes); };
      grows_in_order ? order.take_turn(extent - extents.first, write) : write();
    } catch (...) {
      order.give_up();
      throw;
    }
    return range.size_bytes / 2;
  });
  files.disk.sync(file);
  if (const std::string weight = find_damage(manifest, shard, File::open_uncached(partial), workers); !weight.empty()) {
    fail("{} reads back wrong from {}; check the drive and its cable", weight, quote_path(partial));
  }
  pending.publish();
}

}  // namespace

void restore_shards(const PlaceRequest& request, DiskAccess& disk) {
  const fs::path& root = request.model_root;
  // It erases the drives, so it takes no folder for lost.
  read_installed_config(root);
  if (is_absent(root / kManifestName)) {
    check_no_file_is_lost(root);
    fail("{} has no placement to undo; check --model-root", quote_path(root));
  }
  const File lock = lock_for_writing(root);
  // It compares the shards itself.
  PlacementFiles files(root, {.compares_shards = false}, disk, request.notice);
  const Manifest& manifest = files.manifest;
  files.check_nothing_is_lost();
  for (size_t extent = 0; extent < manifest.grid.size(); ++extent) {
    if (files.has_copy(extent)) continue;
    fail("{} is not downloaded, so its shard cannot be written; run millrace setup --full first",
         name_of(manifest.grid.segment_of(extent), manifest.catalogue));
  }
  const auto is_whole = [&](size_t shard) {
    return files.sources[shard].file &&
           files.sources[shard].file->holds(0, manifest.catalogue.shards[shard].size_bytes);
  };

  std::vector<size_t> shards;
  uint64_t missing_bytes = 0;
  uint64_t present_bytes = 0;
  for (size_t shard = 0; shard < files.sources.size(); ++shard) {
    if (manifest.grid.extents_of_shard(shard).size() == 0) continue;
    if (!files.sources[shard].fault.empty()) throw Error(files.sources[shard].fault);
    disk.remove(partial_path(files.shard_path(shard)));
    shards.push_back(shard);
    (is_whole(shard) ? present_bytes : missing_bytes) += manifest.catalogue.shards[shard].size_bytes;
  }
  if (const uint64_t free_bytes = disk.free_bytes(root); missing_bytes > free_bytes) {
    fail("the shards need {}, but {} has {} free; free some space, or move that folder to a larger drive",
         format_bytes(missing_bytes), quote_path(root), format_bytes(free_bytes));
  }

  BulkWorkers workers(missing_bytes + present_bytes / 2, request.progress("restoring"), request.threads);
  for (const size_t shard : shards) {
    const std::optional<File>& source = files.sources[shard].file;
    if (!is_whole(shard)) {
      rebuild_shard(files, shard, workers);
    } else if (const std::string weight = find_damage(manifest, shard, *source, workers); !weight.empty()) {
      fail("{} in {} differs from what was placed; move that file out of the folder to have it written again", weight,
           quote_path(source->path()));
    }
  }
  disk.replace(root / kChecksumTableName, encode_checksum_table(manifest.catalogue, manifest.grid, manifest.checksums));

  // With no homes left, a kill from here on leaves a model that reads its shards.
  files.manifest.settled = false;
  for (PlacedDrive& drive : files.manifest.drives) {
    drive.pages.assign(drive.pages.size(), kNoPage);
    drive.capacity_bytes = 0;
  }
  files.manifest.packed = {};
  files.commit();
  if (has_readers(root)) {
    fail("the shards are back, but a running model still reads the drives; stop it, then run the same command again");
  }
  for (size_t drive = 0; drive < files.drives.size(); ++drive) files.erase_drive(drive);
  remove_reservations(root, disk);
  files.erase_records();
}

}  // namespace millrace

#include "install/placement/place.h"

#include "base/checksum.h"
#include "base/error.h"
#include "install/placement/drive_choice.h"
#include "install/placement/placement_files.h"
#include "install/placement/reservation.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/locks.h"
#include "storage/inventory/drive_search.h"
#include "storage/inventory/learned_checksums.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

// The manifest's sizes, and those of all other extents that packing would shorten by a page. It reads the latter.
PackedSizes survey_packed_sizes(const PlacementFiles& files, const PlaceRequest& request) {
  const Manifest& manifest = files.manifest;
  const auto saves_a_page = [](const ShardRange& range, uint64_t size_bytes) {
    return paged_bytes({range.shard, range.offset, size_bytes}) < paged_bytes(range);
  };
  std::vector<size_t> candidates;
  uint64_t candidate_bytes = 0;
  manifest.grid.for_each([&](size_t extent, const ShardRange& range) {
    // Nothing but a checksum can show that an expansion was right.
    if (manifest.packed[extent] > 0 || manifest.checksums.extents[extent] == kUnknownChecksum) return;
    if (manifest.homes_of(extent) == 0) return;
    const uint64_t scale_count = files.scales_of(extent).count;
    if (!saves_a_page(range, range.size_bytes - scale_count + scale_count / 8)) return;
    candidates.push_back(extent);
    candidate_bytes += range.size_bytes;
  });

  std::vector<uint32_t> sizes(candidates.size());
  BulkWorkers workers(candidate_bytes, request.progress("reading scales"), request.threads);
  workers.for_each({0, candidates.size()}, [&](size_t index, const HostMemory& buffer) {
    const size_t extent = candidates[index];
    const ShardRange range = manifest.grid.range_of(extent);
    const uint32_t size_bytes = pack_scales(files.read_good_copy(extent, buffer).bytes, files.scales_of(extent));
    if (saves_a_page(range, size_bytes)) sizes[index] = size_bytes;
    return range.size_bytes;
  });
  PackedSizes packed = manifest.packed;
  for (size_t index = 0; index < candidates.size(); ++index) packed.set(candidates[index], sizes[index]);
  return packed;
}

namespace fs = std::filesystem;

PlanSummary summarize(const PlacementFiles& files, const std::vector<DriveSet>& planned, bool move) {
  const Manifest& manifest = files.manifest;
  PlanSummary summary{.model_bytes = manifest.packed.room_for(manifest.grid)};
  for (const PlacedDrive& drive : manifest.drives) summary.drives.push_back({drive.path, drive.bytes_per_second});
  manifest.for_each_stored([&](size_t extent, const ShardRange& range) {
    const DriveSet homes = manifest.homes_of(extent);
    for_each_drive(homes, [&](size_t drive) { summary.drives[drive].bytes_before += paged_bytes(range); });
    for_each_drive(planned[extent], [&](size_t drive) { summary.drives[drive].bytes_after += paged_bytes(range); });
    summary.bytes_to_write += count_drives(planned[extent] & ~homes) * paged_bytes(range);
  });
  for (const PlacementFiles::Source& source : files.sources)
    summary.shards_to_remove += move && !source.paths.empty() ? 1 : 0;
  return summary;
}

void note_what_is_left(const PlacementFiles& files, bool move) {
  for (size_t drive = 0; drive < files.drives.size(); ++drive) {
    if (files.drives[drive].is_present()) continue;
    files.notice(fmt::format("the drive {} is missing; its weights are taken from their other homes",
                             quote_path(files.manifest.drives[drive].path)));
  }
  std::vector<fs::path> links;
  for (size_t shard = 0; shard < files.sources.size(); ++shard) {
    if (!files.sources[shard].fault.empty()) files.notice("left as it is: " + files.sources[shard].fault);
    if (!move || files.sources[shard].paths.empty()) continue;
    const fs::path& path = files.sources[shard].paths.back();
    if (fs::is_symlink(path) || fs::hard_link_count(path) > 1) links.push_back(path);
  }
  if (links.empty()) return;
  const std::string example =
      fs::is_symlink(links[0]) ? fmt::format(", such as {}", quote_path(fs::canonical(links[0]))) : "";
  files.notice(fmt::format(
      "{} of the shards are links, and --move removes only the links; to free their space, delete the files that "
      "they share{}",
      links.size(), example));
}

// Finishes what a kill can leave undone after the last batch was recorded.
void tidy_up(PlacementFiles& files) {
  if (files.has_unrecorded_changes) files.commit();
  files.refresh_records();
}

// Fails unless they are all there, with every extent on them.
std::vector<PlanDrive> recorded_drives(const PlacementFiles& files) {
  files.check_drives_are_own();
  const Manifest& manifest = files.manifest;
  std::vector<PlanDrive> drives;
  bool is_whole = false;
  for (size_t drive = 0; drive < files.drives.size(); ++drive) {
    const PlacedDrive& placed = manifest.drives[drive];
    if (placed.bytes_per_second > 0 && !files.drives[drive].is_present()) {
      fail("the drive {} is missing; connect it, or run millrace place without it", quote_path(placed.path));
    }
    is_whole |= placed.bytes_per_second > 0;
    drives.push_back({placed.bytes_per_second, 0});
  }
  for (size_t extent = 0; is_whole && extent < manifest.grid.size(); ++extent) {
    is_whole = manifest.homes_of(extent) != 0 || !files.is_in_source(extent);
  }
  if (!is_whole) fail("the placement of {} is unfinished; run millrace place again first", quote_path(files.root));
  return drives;
}

ScalePacking measure_experts(const Manifest& manifest, bool is_freed) {
  ScalePacking packing{.is_freed = is_freed};
  for (const ShardSegment& segment : manifest.grid.segments()) {
    if (segment.kind != ShardSegment::Kind::kExpert) continue;
    packing.plain_expert_bytes += paged_bytes(segment.range);
    packing.stored_expert_bytes += manifest.packed.room_for(manifest.grid, segment);
  }
  return packing;
}

}  // namespace

void mend_or_name_lost_files(const PlaceRequest& request, std::span<const fs::path> drives, DiskAccess& disk) {
  if (request.dry_run) return check_no_file_is_lost(request.model_root, drives);
  for (const std::string& line : recover_lost_files(request.model_root, drives, disk)) {
    if (request.notice) request.notice(line);
  }
}

bool place_model(const PlaceRequest& request, DiskAccess& disk) {
  const std::vector<fs::path> paths = checked_paths(request);
  mend_or_name_lost_files(request, paths, disk);
  check_model_root(request.model_root);
  std::optional<File> lock;
  if (!request.dry_run) lock = lock_for_writing(request.model_root);
  const ByteProgress checking = request.progress("checking the shards");
  PlacementFiles files(request.model_root, {.given_drives = paths, .progress = checking}, disk, request.notice);
  files.check_nothing_is_lost();
  forget_unlabelled_drives(files, request.dry_run);

  std::vector<PlanDrive> drives = rate_drives(files, request, paths);
  measure_capacities(files, request.move, drives);
  const PlacementPlan plan =
      make_plan(files, request, drives, files.manifest.packed, [&](size_t extent) { return files.has_copy(extent); });
  note_what_is_left(files, request.move);
  const PlanSummary summary = summarize(files, plan.homes, request.move);
  if (request.on_plan) request.on_plan(summary);
  if (request.dry_run) return true;
  gather_checksums(files, files.notice, checking);

  if (!files.manifest.settled || summary.shards_to_remove > 0) return carry_out_plan(files, plan, request, "placing");
  tidy_up(files);
  return true;
}

std::optional<ScalePacking> set_scale_form(const PlaceRequest& request, ScaleForm form, DiskAccess& disk) {
  check_model_root(request.model_root);
  if (is_absent(request.model_root / kManifestName)) return std::nullopt;
  const File lock = lock_for_writing(request.model_root);
  PlacementFiles files(request.model_root, {.progress = request.progress("checking the shards")}, disk, request.notice);
  files.check_nothing_is_lost();
  forget_unlabelled_drives(files, false);
  std::vector<PlanDrive> drives = recorded_drives(files);
  const PackedSizes packed = form == ScaleForm::kPacked ? survey_packed_sizes(files, request) : PackedSizes();
  if (files.manifest.settled && packed == files.manifest.packed) {
    tidy_up(files);
    return measure_experts(files.manifest, true);
  }

  PlaceRequest as_placed = request;
  as_placed.copies.reset();
  as_placed.move = false;
  measure_capacities(files, false, drives);
  const PlacementPlan plan =
      make_plan(files, as_placed, drives, packed, [&](size_t extent) { return files.has_copy(extent); });
  const bool is_freed =
      carry_out_plan(files, plan, as_placed, form == ScaleForm::kPacked ? "packing scales" : "unpacking scales");
  return measure_experts(files.manifest, is_freed);
}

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

namespace {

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
  // Restoring erases the drives, so it must not guess: a folder that lacks its config is an error here.
  read_installed_config(root);
  if (is_absent(root / kManifestName)) {
    check_no_file_is_lost(root);
    fail("{} has no placement to undo; check --model-root", quote_path(root));
  }
  const File lock = lock_for_writing(root);
  // Restoring compares the shards with the placement itself, so the inventory need not.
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

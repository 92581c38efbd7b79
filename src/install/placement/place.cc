#include "install/placement/place.h"

#include "base/error.h"
#include "install/placement/drive_choice.h"
#include "install/placement/scale_survey.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/locks.h"
#include "storage/inventory/learned_checksums.h"
#include "storage/inventory/owner.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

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

// What a kill can leave undone in a placement that is settled.
void tidy_up(PlacementFiles& files) {
  if (files.has_unrecorded_changes) files.commit();
  for (const std::string_view name : {kManifestName, kOwnerName}) {
    if (const fs::path partial = partial_path(files.root / name); !is_absent(partial)) files.disk.remove(partial);
  }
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

}  // namespace millrace

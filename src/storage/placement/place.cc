#include "storage/placement/place.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>

#include "base/error.h"
#include "checkpoint/model_folder.h"
#include "storage/placement/drive_folder.h"
#include "storage/placement/locks.h"
#include "storage/placement/mover.h"
#include "storage/placement/planner.h"
#include "storage/placement/scale_survey.h"
#include "storage/placement/shares.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// Free space that has changed by less than this part of the model is no reason for a new plan.
constexpr uint64_t kCapacityToleranceDivisor = 50;

std::vector<fs::path> checked_paths(const PlaceRequest& request) {
  if (request.drives.empty() || request.drives.size() > kMaxDrives) {
    fail("{} drives were given; give from 1 to {}", request.drives.size(), kMaxDrives);
  }
  if (const double copies = request.copies.value_or(1);
      copies != kCopiesThatFit && copies > static_cast<double>(request.drives.size())) {
    fail("{:g} copies need more drives than {}; add a drive or lower --copies", copies, request.drives.size());
  }
  std::vector<fs::path> paths;
  for (const DriveRequest& drive : request.drives) {
    // Creating it could fill the system's disk in place of a drive that is not mounted.
    std::error_code error;
    if (!fs::is_directory(drive.path, error)) {
      fail("{} is not a folder; mount the drive, or create the folder on it", quote_path(drive.path));
    }
    if (::access(drive.path.c_str(), W_OK) != 0) {
      fail("cannot write in {}: {}; check its permissions", quote_path(drive.path), describe_errno(errno));
    }
    paths.push_back(fs::canonical(drive.path));
    if (std::count(paths.begin(), paths.end(), paths.back()) > 1) {
      fail("the drive {} is given twice; give each once", quote_path(paths.back()));
    }
  }
  return paths;
}

// Drives that were lost while empty, as by a kill before they got their label.
void forget_empty_missing_drives(PlacementFiles& files, bool dry_run) {
  for (size_t drive = files.drives.size(); drive-- > 0;) {
    if (files.drives[drive].is_present || !files.manifest.drives[drive].is_empty()) continue;
    if (!dry_run) files.erase_drive(drive);
    files.forget_drive(drive);
    files.manifest.settled = false;
  }
}

size_t find_or_add_drive(PlacementFiles& files, const fs::path& path) {
  const std::optional<uint64_t> id = read_drive_id(path, files.manifest.id);
  for (size_t drive = 0; drive < files.drives.size(); ++drive) {
    const PlacedDrive& placed = files.manifest.drives[drive];
    if (files.drives[drive].is_present && placed.path == path) return drive;
    if (id == placed.id) {
      fail("{} and {} hold the same drive's folder; give only one of them, or delete the copy {}",
           quote_path(placed.path), quote_path(path), quote_path(drive_folder(path, files.manifest.id)));
    }
  }
  files.add_drive({new_random_id(), path}, true);
  return files.drives.size() - 1;
}

// One for each of the manifest's drives, to which it adds the new ones. A known drive is not measured again, so that
// the wobble of a measurement moves nothing.
std::vector<PlanDrive> rate_drives(PlacementFiles& files, const PlaceRequest& request,
                                   const std::vector<fs::path>& paths) {
  std::vector<size_t> indices;
  indices.reserve(paths.size());
  for (const fs::path& path : paths) indices.push_back(find_or_add_drive(files, path));
  std::vector<PlanDrive> drives(files.drives.size(), {0, 0});
  for (size_t given = 0; given < paths.size(); ++given) {
    double rate =
        request.drives[given].bytes_per_second.value_or(files.manifest.drives[indices[given]].bytes_per_second);
    if (rate == 0) rate = request.measure_rate(paths[given]);
    require(rate > 0, "a drive has a rate");
    drives[indices[given]].bytes_per_second = rate;
  }
  return drives;
}

// What is free, what the placement holds already, and what --move will free. Folders on one file system share that.
void measure_capacities(PlacementFiles& files, bool move, std::vector<PlanDrive>& drives) {
  const Manifest& manifest = files.manifest;
  const uint64_t slack_bytes = planning_slack_bytes(manifest.grid);
  std::map<uint64_t, std::vector<size_t>> sharers;
  std::map<uint64_t, uint64_t> own_bytes;
  std::vector<uint64_t> held_bytes(drives.size());
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    if (!files.drives[drive].is_present) continue;
    const uint64_t device = files.disk.device(manifest.drives[drive].path);
    held_bytes[drive] = manifest.bytes_on(drive);
    own_bytes[device] += std::max(held_bytes[drive], bytes_freed_by_removing(files.folder_of(drive) / kDataName));
    if (drives[drive].bytes_per_second > 0) sharers[device].push_back(drive);
  }
  // A shard is removed only after it is placed, so the largest one's space cannot be counted on.
  std::map<uint64_t, uint64_t> largest_shard_bytes;
  for (size_t shard = 0; move && shard < files.sources.size(); ++shard) {
    if (!files.sources[shard].file) continue;
    const uint64_t device = files.disk.device(files.shard_path(shard));
    const uint64_t bytes = bytes_freed_by_removing(files.shard_path(shard));
    own_bytes[device] += std::min(bytes, largest_shard_bytes[device]);
    largest_shard_bytes[device] = std::max(bytes, largest_shard_bytes[device]);
  }
  for (const auto& [device, members] : sharers) {
    const fs::path& path = manifest.drives[members[0]].path;
    const uint64_t all_bytes = files.disk.free_bytes(path) + own_bytes[device];
    std::vector<Claim> claims;
    for (const size_t drive : members) {
      // Others' files may have eaten into the reserve, which is no reason to evict anything.
      claims.push_back({drives[drive].bytes_per_second, static_cast<double>(held_bytes[drive] + slack_bytes),
                        static_cast<double>(manifest.grid.total_bytes() + slack_bytes)});
    }
    const uint64_t usable_bytes = all_bytes - std::min(all_bytes, reserve_bytes(manifest.grid));
    const std::vector<double> parts = divide_within_bounds(static_cast<double>(usable_bytes), claims);
    for (size_t member = 0; member < members.size(); ++member) {
      drives[members[member]].capacity_bytes = static_cast<uint64_t>(parts[member]);
    }
    if (members.size() > 1) {
      files.notice(fmt::format("{} and {} are on one file system, so they share its speed, its space and its fate",
                               quote_path(path), quote_path(manifest.drives[members[1]].path)));
    }
  }
}

bool is_planned_already(const Manifest& manifest, const std::vector<PlanDrive>& drives, double copies) {
  const auto is_same = [&](const PlanDrive& now, const PlacedDrive& before) {
    const auto [least, most] = std::minmax(now.capacity_bytes, before.capacity_bytes);
    return now.bytes_per_second == before.bytes_per_second &&
           most - least <= manifest.grid.total_bytes() / kCapacityToleranceDivisor;
  };
  return manifest.settled && manifest.copies == copies &&
         std::equal(drives.begin(), drives.end(), manifest.drives.begin(), is_same);
}

PlacementPlan make_plan(PlacementFiles& files, const PlaceRequest& request, const std::vector<PlanDrive>& drives,
                        const PackedSizes& packed) {
  Manifest& manifest = files.manifest;
  const auto most_copies = static_cast<double>(
      std::count_if(drives.begin(), drives.end(), [](const PlanDrive& drive) { return drive.bytes_per_second > 0; }));
  const double copies = request.copies.value_or(
      manifest.copies == kCopiesThatFit ? kCopiesThatFit : std::min(manifest.copies, most_copies));
  std::vector<DriveSet> homes(manifest.grid.size());
  for (size_t extent = 0; extent < homes.size(); ++extent) homes[extent] = manifest.homes_of(extent);
  if (is_planned_already(manifest, drives, copies) && packed == manifest.packed) return {std::move(homes), packed};

  manifest.settled = false;
  manifest.copies = copies;
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    manifest.drives[drive].bytes_per_second = drives[drive].bytes_per_second;
    manifest.drives[drive].capacity_bytes = drives[drive].capacity_bytes;
  }
  if (copies != kCopiesThatFit && copies == static_cast<double>(static_cast<size_t>(copies))) {
    return {plan_homes(manifest.grid, drives, copies, std::move(homes), nullptr, packed), packed};
  }
  const fs::path usage_path =
      request.usage_path ? *request.usage_path : default_usage_path(files.config, manifest.catalogue);
  const UsageCounts usage = load_usage_counts(usage_path, files.config, files.notice);
  return {plan_homes(manifest.grid, drives, copies, std::move(homes), &usage, packed), packed};
}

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
  for (const PlacementFiles::Source& source : files.sources) summary.shards_to_remove += move && source.file ? 1 : 0;
  return summary;
}

void note_what_is_left(const PlacementFiles& files, bool move) {
  for (size_t drive = 0; drive < files.drives.size(); ++drive) {
    if (files.drives[drive].is_present) continue;
    files.notice(fmt::format("the drive {} is missing; its weights are taken from their other homes",
                             quote_path(files.manifest.drives[drive].path)));
  }
  std::vector<fs::path> links;
  for (size_t shard = 0; shard < files.sources.size(); ++shard) {
    if (!files.sources[shard].fault.empty()) files.notice("left as it is: " + files.sources[shard].fault);
    const fs::path path = files.shard_path(shard);
    if (move && files.sources[shard].file && (fs::is_symlink(path) || fs::hard_link_count(path) > 1)) {
      links.push_back(path);
    }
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
  if (const fs::path partial = partial_path(files.root / kManifestName); !is_absent(partial))
    files.disk.remove(partial);
  files.write_spare_manifests();
  files.write_spare_model_files();
}

// Fails unless they are all there, with every extent on them.
std::vector<PlanDrive> recorded_drives(const PlacementFiles& files) {
  const Manifest& manifest = files.manifest;
  std::vector<PlanDrive> drives;
  bool is_whole = false;
  for (size_t drive = 0; drive < files.drives.size(); ++drive) {
    const PlacedDrive& placed = manifest.drives[drive];
    if (placed.bytes_per_second > 0 && !files.drives[drive].is_present) {
      fail("the drive {} is missing; connect it, or run millrace place without it", quote_path(placed.path));
    }
    is_whole |= placed.bytes_per_second > 0;
    drives.push_back({placed.bytes_per_second, 0});
  }
  for (size_t extent = 0; is_whole && extent < manifest.grid.size(); ++extent) {
    is_whole = manifest.homes_of(extent) != 0;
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

bool place_model(const PlaceRequest& request, DiskAccess& disk) {
  check_model_root(request.model_root);
  const std::vector<fs::path> paths = checked_paths(request);
  std::optional<File> lock;
  if (!request.dry_run) lock = lock_for_writing(request.model_root);
  PlacementFiles files(request.model_root, paths, disk, request.notice);
  files.check_nothing_is_lost();
  forget_empty_missing_drives(files, request.dry_run);

  std::vector<PlanDrive> drives = rate_drives(files, request, paths);
  measure_capacities(files, request.move, drives);
  const PlacementPlan plan = make_plan(files, request, drives, files.manifest.packed);
  note_what_is_left(files, request.move);
  const PlanSummary summary = summarize(files, plan.homes, request.move);
  if (request.on_plan) request.on_plan(summary);
  if (request.dry_run) return true;

  if (!files.manifest.settled || summary.shards_to_remove > 0) return carry_out_plan(files, plan, request, "placing");
  tidy_up(files);
  return true;
}

std::optional<ScalePacking> set_scale_form(const PlaceRequest& request, ScaleForm form, DiskAccess& disk) {
  check_model_root(request.model_root);
  if (is_absent(request.model_root / kManifestName)) return std::nullopt;
  const File lock = lock_for_writing(request.model_root);
  PlacementFiles files(request.model_root, {}, disk, request.notice);
  files.check_nothing_is_lost();
  forget_empty_missing_drives(files, false);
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
  const bool is_freed = carry_out_plan(files, make_plan(files, as_placed, drives, packed), as_placed,
                                       form == ScaleForm::kPacked ? "packing scales" : "unpacking scales");
  return measure_experts(files.manifest, is_freed);
}

}  // namespace millrace

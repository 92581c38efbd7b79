#include "install/placement/drive_choice.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>

#include "base/error.h"
#include "base/file.h"
#include "install/placement/planner.h"
#include "storage/formats/manifest.h"
#include "storage/inventory/drive_search.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// Free space that has changed by less than this part of the model is no reason for a new plan.
constexpr uint64_t kCapacityToleranceDivisor = 50;

bool is_among(const fs::path& path, std::span<const fs::path> given) {
  return std::ranges::any_of(given, [&](const fs::path& other) { return real_path(other) == path; });
}

bool is_needed(const Inventory& inventory, size_t drive) {
  for (size_t extent = 0; extent < inventory.manifest.grid.size(); ++extent) {
    if (inventory.manifest.drives[drive].holds(extent) && !inventory.has_copy(extent)) return true;
  }
  return false;
}

// A bare mount point looks like an empty drive, and what is written there vanishes under the real one.
void check_is_no_bare_mount_point(const PlacementFiles& files, const PlaceRequest& request, const fs::path& path) {
  if (is_among(path, request.replaced_drives)) return;
  const std::string option = "--replace-drive " + shell_word(path.native());
  for (const Inventory::Drive& drive : files.drives) {
    if (drive.recorded_path != path || !drive.was_labelled) continue;
    fail(
        "the drive that was at {} is not there, and this may be its bare mount point; mount it, or if another drive "
        "has taken its place for good, add {}",
        quote_path(path), option);
  }
}

void check_is_no_other_copys(const PlacementFiles& files, const PlaceRequest& request, const fs::path& path) {
  const fs::path folder = drive_folder(path, files.manifest.id);
  const std::optional<Owner> owner = read_owner(folder, files.manifest.id);
  if (!owner) return;
  const fs::path other_root = find_owner(*owner, files.root);
  if (other_root == real_path(files.root) || (other_root.empty() && is_among(path, request.replaced_drives))) return;
  fail("{} belongs to {}, another copy of this model; give another folder on that drive{}", quote_path(folder),
       quote_path(other_root.empty() ? owner->root : other_root),
       other_root.empty() ? ", or if that copy is gone, add --replace-drive " + shell_word(path.native()) : "");
}

size_t find_or_add_drive(PlacementFiles& files, const PlaceRequest& request, const fs::path& path) {
  const std::optional<uint64_t> id = read_drive_id(path, files.manifest.id);
  for (size_t drive = 0; drive < files.drives.size(); ++drive) {
    const PlacedDrive& placed = files.manifest.drives[drive];
    if (files.drives[drive].is_present() && placed.path == path) {
      files.claim_drive(drive);
      return drive;
    }
    if (id == placed.id) {
      fail("{} and {} hold the same drive's folder; give only one of them, or delete the copy {}",
           quote_path(placed.path), quote_path(path), quote_path(drive_folder(path, files.manifest.id)));
    }
  }
  check_is_no_other_copys(files, request, path);
  check_is_no_bare_mount_point(files, request, path);
  files.add_drive({new_random_id(), path});
  return files.drives.size() - 1;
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

// Every weight is spread alike, so a part of the model fits where the whole would fit drives that much larger.
std::vector<PlanDrive> scaled_to_whole(std::vector<PlanDrive> drives, const ExtentGrid& grid,
                                       const std::vector<bool>& wanted) {
  uint64_t wanted_bytes = 0;
  grid.for_each(
      [&](size_t extent, const ShardRange& range) { wanted_bytes += wanted[extent] ? paged_bytes(range) : 0; });
  if (wanted_bytes == 0 || wanted_bytes == grid.total_bytes()) return drives;
  for (PlanDrive& drive : drives) {
    const double scaled_bytes = static_cast<double>(drive.capacity_bytes) * ratio(grid.total_bytes(), wanted_bytes);
    drive.capacity_bytes = static_cast<uint64_t>(std::min(scaled_bytes, 2 * static_cast<double>(grid.total_bytes())));
  }
  return drives;
}

}  // namespace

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

std::vector<DriveRequest> drives_as_placed(const Inventory& inventory, std::span<const fs::path> replaced) {
  std::vector<DriveRequest> drives;
  for (size_t drive = 0; drive < inventory.drives.size(); ++drive) {
    const PlacedDrive& placed = inventory.manifest.drives[drive];
    const Inventory::Drive& found = inventory.drives[drive];
    // Without a label, nothing would show whether the drive is mounted.
    if (!found.was_labelled) continue;
    if (placed.bytes_per_second == 0 && (found.is_present() || !is_needed(inventory, drive))) continue;
    if (found.is_present()) {
      drives.push_back({placed.path, placed.bytes_per_second});
    } else if (is_among(placed.path, replaced)) {
      drives.push_back({placed.path});
    } else {
      fail(
          "the drive {} is missing; connect it, or if it is gone for good, to keep what is left and fetch the rest, "
          "run {}",
          quote_path(placed.path), inventory.refetch_command());
    }
  }
  inventory.check_drives_are_own();
  if (drives.empty()) {
    fail("the placement of {} was stopped before it reached its drives; run that command again, with --drive",
         quote_path(inventory.root));
  }
  return drives;
}

void forget_unlabelled_drives(PlacementFiles& files, bool dry_run) {
  for (size_t drive = files.drives.size(); drive-- > 0;) {
    if (files.drives[drive].was_labelled) continue;
    if (!dry_run) files.erase_drive(drive);
    files.forget_drive(drive);
    files.manifest.settled = false;
  }
}

std::vector<PlanDrive> rate_drives(PlacementFiles& files, const PlaceRequest& request,
                                   const std::vector<fs::path>& paths) {
  std::vector<size_t> indices;
  indices.reserve(paths.size());
  for (const fs::path& path : paths) indices.push_back(find_or_add_drive(files, request, path));
  std::vector<PlanDrive> drives(files.drives.size(), {0, 0});
  for (size_t given = 0; given < paths.size(); ++given) {
    double rate =
        request.drives[given].bytes_per_second.value_or(files.manifest.drives[indices[given]].bytes_per_second);
    if (rate == 0 && request.measure_rate) rate = request.measure_rate(paths[given]);
    require(rate > 0, "a drive has a rate");
    drives[indices[given]].bytes_per_second = rate;
  }
  return drives;
}

void measure_capacities(PlacementFiles& files, bool move, std::vector<PlanDrive>& drives) {
  const Manifest& manifest = files.manifest;
  const uint64_t slack_bytes = planning_slack_bytes(manifest.grid);
  std::map<uint64_t, std::vector<size_t>> sharers;
  std::map<uint64_t, uint64_t> own_bytes;
  std::vector<uint64_t> held_bytes(drives.size());
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    if (!files.drives[drive].is_own()) continue;
    const uint64_t device = files.disk.device(manifest.drives[drive].path);
    held_bytes[drive] = manifest.bytes_on(drive);
    own_bytes[device] += std::max(held_bytes[drive], bytes_freed_by_removing(files.folder_of(drive) / kDataName));
    if (drives[drive].bytes_per_second > 0) sharers[device].push_back(drive);
  }
  // A shard is removed only after it is placed, so the largest one's space cannot be counted on.
  std::map<uint64_t, uint64_t> largest_shard_bytes;
  for (size_t shard = 0; move && shard < files.sources.size(); ++shard) {
    if (files.sources[shard].paths.empty()) continue;
    const uint64_t device = files.disk.device(files.sources[shard].paths.back());
    const uint64_t bytes = files.sources[shard].bytes_freed_by_removing();
    own_bytes[device] += std::min(bytes, largest_shard_bytes[device]);
    largest_shard_bytes[device] = std::max(bytes, largest_shard_bytes[device]);
  }
  for (const auto& [device, members] : sharers) {
    const fs::path& path = manifest.drives[members[0]].path;
    const uint64_t all_bytes = files.disk.free_bytes(path) + own_bytes[device];
    std::vector<Claim> claims;
    for (const size_t drive : members) {
      // Other programs' files may have used up part of the reserve. That is no reason to move weights off the drive.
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

PlacementPlan make_plan(PlacementFiles& files, const PlaceRequest& request, const std::vector<PlanDrive>& drives,
                        const PackedSizes& packed, const std::function<bool(size_t extent)>& is_wanted) {
  Manifest& manifest = files.manifest;
  const auto most_copies = static_cast<double>(
      std::count_if(drives.begin(), drives.end(), [](const PlanDrive& drive) { return drive.bytes_per_second > 0; }));
  const double copies = request.copies.value_or(
      manifest.copies == kCopiesThatFit ? kCopiesThatFit : std::min(manifest.copies, most_copies));
  std::vector<DriveSet> homes(manifest.grid.size());
  std::vector<bool> wanted(homes.size());
  bool has_all = true;  // A partial installation may have grown since.
  for (size_t extent = 0; extent < homes.size(); ++extent) {
    homes[extent] = manifest.homes_of(extent);
    wanted[extent] = is_wanted(extent);
    has_all &= homes[extent] != 0 || !wanted[extent];
  }
  if (has_all && is_planned_already(manifest, drives, copies) && packed == manifest.packed)
    return {std::move(homes), packed};

  manifest.settled = false;
  manifest.copies = copies;
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    manifest.drives[drive].bytes_per_second = drives[drive].bytes_per_second;
    manifest.drives[drive].capacity_bytes = drives[drive].capacity_bytes;
  }
  std::optional<UsageCounts> usage;
  if (copies == kCopiesThatFit || copies != static_cast<double>(static_cast<size_t>(copies))) {
    const fs::path path =
        request.usage_path ? *request.usage_path : default_usage_path(files.config, manifest.catalogue);
    usage = load_usage_counts(path, files.config, files.notice);
  }
  homes = plan_homes(manifest.grid, scaled_to_whole(drives, manifest.grid, wanted), copies, std::move(homes),
                     usage ? &*usage : nullptr, packed);
  for (size_t extent = 0; extent < homes.size(); ++extent) {
    if (!wanted[extent]) homes[extent] = 0;
  }
  return {std::move(homes), packed};
}

}  // namespace millrace

#include "install/placement/placement_files.h"

#include <fmt/ranges.h>
#include <random>

#include "base/checksum.h"
#include "base/error.h"
#include "base/file.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/manifest.h"
#include "storage/formats/pack_file.h"
#include "storage/inventory/drive_search.h"
#include "storage/inventory/recovery.h"

namespace millrace {

namespace fs = std::filesystem;

uint64_t new_random_id() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

PlacementFiles::PlacementFiles(const fs::path& model_root, const InventoryOptions& options, DiskAccess& used_disk,
                               Notice on_notice)
    : Inventory(take_inventory(model_root, options)),
      disk(used_disk),
      notice(on_notice ? std::move(on_notice) : [](const std::string&) {}) {
  if (has_stale_placement) fail_stale();
  if (is_placed && is_drive_folder(root)) {
    fail("{} is a drive's folder; copy all its files but {} and {} to a new folder, and give that as --model-root",
         quote_path(root), quote(kDataName), quote(kLabelName));
  }
  if (!is_placed) manifest.id = new_random_id();
  if (!table_fault.empty()) notice(table_fault + "; the shards are taken as they are");
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    const PlacedDrive& placed = manifest.drives[drive];
    if (!drives[drive].is_present()) continue;
    has_unrecorded_changes |= placed.path != drives[drive].recorded_path;
    if (read_drive_id(placed.path, manifest.id) != placed.id) manifest.settled = false;
    if (drives[drive].lost_bytes == 0) continue;
    manifest.settled = false;
    notice(fmt::format("{} has lost {} of its weights", quote_path(folder_of(drive) / kDataName),
                       format_bytes(drives[drive].lost_bytes)));
  }
}

void PlacementFiles::add_drive(PlacedDrive placed) {
  if (drives.size() == kMaxRecordedDrives) {
    fail("the placement would list more than {} drives, old and new; finish placing on the last ones first",
         kMaxRecordedDrives);
  }
  placed.pages.assign(manifest.grid.size(), kNoPage);
  drives.push_back({FoundDrive{placed.path}, placed.path, false});
  manifest.drives.push_back(std::move(placed));
}

void PlacementFiles::claim_drive(size_t drive) {
  std::optional<FoundDrive>& found_at = drives[drive].found_at;
  if (!found_at) return;
  if (found_at->ownership == Ownership::kShared) throw Error(found_at->why_shared);
  found_at->ownership = Ownership::kOwn;
}

void PlacementFiles::forget_drive(size_t drive) {
  manifest.drives.erase(manifest.drives.begin() + static_cast<ptrdiff_t>(drive));
  drives.erase(drives.begin() + static_cast<ptrdiff_t>(drive));
  cut_off.clear();
}

void PlacementFiles::check_nothing_is_lost() const {
  const bool may_be_partial = shards.may_be_partial();
  for (size_t extent = 0; extent < manifest.grid.size(); ++extent) {
    if (!has_copy(extent) && (manifest.homes_of(extent) != 0 || !may_be_partial)) fail_lost(extent);
  }
  for (const auto& [extent, drive] : cut_off) {
    if (!has_copy(extent)) fail_lost(extent);
  }
}

bool PlacementFiles::has_lost_extents() const {
  for (size_t extent = 0; extent < manifest.grid.size(); ++extent) {
    if (manifest.homes_of(extent) != 0 && !has_copy(extent)) return true;
  }
  return std::ranges::any_of(drives, [](const Drive& drive) { return drive.lost_bytes > 0; });
}

void PlacementFiles::forget_what_is_lost(const Origin& source_record) {
  for (size_t extent = 0; extent < manifest.grid.size(); ++extent) {
    if (has_copy(extent)) continue;
    // Only the Hub's own weights can be fetched when they are needed.
    const OriginFile* file =
        source_record.find(manifest.catalogue.shards[manifest.grid.range_of(extent).shard].file_name);
    if (manifest.homes_of(extent) != 0 && (file == nullptr || file->state == OriginFile::State::kFound)) {
      fail("{} is lost, and set-up has never compared its shard with the Hub's; connect its drive, or add --full",
           name_of(manifest.grid.segment_of(extent), manifest.catalogue));
    }
    for (PlacedDrive& drive : manifest.drives) drive.pages[extent] = kNoPage;
    manifest.packed.set(extent, 0);
  }
  cut_off.clear();
}

PlacementFiles::GoodCopy PlacementFiles::read_good_copy(size_t extent, const HostMemory& buffer) const {
  const ShardRange range = manifest.grid.range_of(extent);
  const uint64_t known = manifest.checksums.extents[extent];
  if (const std::span<std::byte> bytes = read_from_homes(extent, buffer); !bytes.empty()) return {bytes, known};
  std::vector<std::string> bad_files;
  for_each_drive(readable_homes(extent),
                 [&](size_t drive) { bad_files.push_back(quote_path(folder_of(drive) / kDataName)); });
  if (const std::optional<File>& source = sources[range.shard].file; source && holds_range(*source, range)) {
    const uint64_t checksum = checksum_of(read_extent(*source, range.offset, range.size_bytes, buffer));
    if (known == kUnknownChecksum || checksum == known) {
      return {buffer.bytes().subspan(range.offset % kPageBytes, range.size_bytes), checksum, checksum == known};
    }
    bad_files.push_back(quote_path(source->path()));
  }
  fail("{} is damaged or unreadable in {}; check the drive, and download {} again or run {}",
       name_of(manifest.grid.segment_of(extent), manifest.catalogue), fmt::join(bad_files, " and "),
       quote_path(shard_path(range.shard)), command_for("doctor --repair", root));
}

ScaleRun PlacementFiles::scales_of(size_t extent) const {
  const ShardSegment& segment = manifest.grid.segment_of(extent);
  if (segment.kind != ShardSegment::Kind::kExpert) return {};
  const ShardRange range = manifest.grid.range_of(segment, extent);
  return scales_within(expert_layout(config.moe), range.offset - segment.range.offset, range.size_bytes);
}

std::vector<std::optional<File>> PlacementFiles::begin_changes() {
  // The manifest comes first, so that nothing is ever on a drive that it does not list.
  commit();
  std::vector<std::optional<File>> data_files(drives.size());
  bool has_new_drive = false;
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    if (!stays(drive)) continue;
    require(drives[drive].is_own(), "a drive that stays is claimed");
    const PlacedDrive& placed = manifest.drives[drive];
    const fs::path folder = folder_of(drive);
    if (is_absent(folder)) disk.create_folder(folder);
    write_owner(folder);
    if (read_drive_id(placed.path, manifest.id) != placed.id) {
      disk.replace(folder / kLabelName, encode_label(manifest.id, placed.id));
    }
    has_new_drive |= !std::exchange(drives[drive].was_labelled, true);
    data_files[drive] = disk.open_for_update(folder / kDataName);
    drives[drive].data = File::open_uncached(folder / kDataName);
  }
  if (has_new_drive) commit();
  refresh_records();
  return data_files;
}

void PlacementFiles::commit() {
  claim_drives();
  ++manifest.generation;
  // After a kill, this tells a drive that never got its label from one that is not mounted.
  std::vector<uint64_t> capacities;
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    uint64_t& capacity = manifest.drives[drive].capacity_bytes;
    capacities.push_back(std::exchange(capacity, drives[drive].was_labelled ? capacity : 0));
  }
  std::string content = encode_manifest(manifest);
  for (size_t drive = 0; drive < drives.size(); ++drive) manifest.drives[drive].capacity_bytes = capacities[drive];
  disk.replace(root / kManifestName, content);
  claim_root();
  write_spare_manifests(std::move(content));
}

std::string PlacementFiles::owner_record(const fs::path& folder) const {
  Owner owner{manifest.id, real_path(root), inode_of(root), inode_of(folder), inode_of(real_path(root).parent_path())};
  if (folder != root) return encode_owner(owner);
  for (const PlacedDrive& drive : manifest.drives) owner.drives.push_back(drive.path);
  owner.shard_stamps = vouched_stamps;
  return encode_owner(owner);
}

void PlacementFiles::write_owner(const fs::path& folder) {
  const std::string record = owner_record(folder);
  const std::optional<Owner> present = read_owner(folder, manifest.id);
  if (!present || encode_owner(*present) != record) disk.replace(folder / kOwnerName, record);
}

// Writes owner records on drives that are known to be ours only by weaker signs, such as lying beside the model's
// folder, since those signs may not survive the next manifest.
void PlacementFiles::claim_drives() {
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    if (!drives[drive].is_own() || !drives[drive].was_labelled) continue;
    try {
      write_owner(folder_of(drive));
    } catch (const Error&) {
      // A drive that leaves may be failing.
      if (stays(drive)) throw;
    }
  }
}

void PlacementFiles::claim_root() {
  write_owner(root);
  try {
    const fs::path hint = owner_hint_path(root);
    const std::optional<Owner> present = read_owner_file(hint);
    if (present && present->placement_id != manifest.id)
      write_cache_file(earlier_hint_path(present->placement_id), encode_owner(*present));
    if (!present || encode_owner(*present) != owner_record(root)) write_cache_file(hint, owner_record(root));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): without it, the user names the drives.
  }
}

void PlacementFiles::for_each_spare_folder(const std::function<void(const fs::path& folder)>& write) {
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    if (!drives[drive].data || !drives[drive].is_own() || !stays(drive)) continue;
    try {
      write(folder_of(drive));
    } catch (const Error& error) {
      if (drives_without_spare_.insert(manifest.drives[drive].id).second) {
        notice(fmt::format("no spare was made: {}", error.what()));
      }
    }
  }
}

void PlacementFiles::write_spare_manifests(std::string content) {
  for_each_spare_folder([&](const fs::path& folder) {
    if (is_same_manifest(folder / kManifestName, root / kManifestName)) return;
    if (content.empty()) return copy_small_file(root / kManifestName, folder / kManifestName, disk);
    disk.replace(folder / kManifestName, content);
  });
}

// A record that is right already is not written again, so what a kill left of another version would stay for ever.
void PlacementFiles::remove_partial_records(const fs::path& folder, std::span<const std::string_view> names) {
  for (const std::string_view name : names) {
    if (const fs::path partial = partial_path(folder / name); !is_absent(partial)) disk.remove(partial);
  }
}

void PlacementFiles::refresh_records() {
  constexpr std::array kRecordNames = {kManifestName, kOwnerName, kLabelName};
  remove_partial_records(root, kRecordNames);
  claim_drives();
  claim_root();
  write_spare_manifests({});
  for_each_spare_folder([&](const fs::path& folder) {
    remove_partial_records(folder, kRecordNames);
    remove_partial_records(folder, kSpareModelFiles);
    for (const std::string_view name : kSpareModelFiles) {
      const fs::path path = (name == kOriginName ? root : metadata_folder(root)) / name;
      if (!is_absent(path)) copy_small_file(path, folder / name, disk);
    }
  });
}

void PlacementFiles::erase_drive(size_t drive) {
  const fs::path folder = folder_of(drive);
  Drive& found = drives[drive];
  found.data.reset();
  // Another drive may now be mounted at a missing one's path. Only a folder with neither label nor data is a leftover
  // of ours.
  const bool is_litter = !is_absent(folder) && is_absent(folder / kLabelName) && is_absent(folder / kDataName);
  if (!found.is_own() && !is_litter) {
    if (!found.found_at || !found.found_at->other_root.empty()) return;
    return notice(fmt::format("{} is left, since another copy of {} may use it; if there is none, delete it",
                              quote_path(folder), quote_path(root)));
  }
  found.found_at.reset();
  std::vector<std::string_view> names(kSpareModelFiles.begin(), kSpareModelFiles.end());
  // These go last, so that a run after a kill knows the rest for its own.
  names.insert(names.end(), {kManifestName, kDataName, kLabelName, kOwnerName});
  try {
    remove_pack_files(folder / kPackFolderName, "", disk);
    for (const std::string_view name : names) disk.remove(partial_path(folder / name));
    for (const std::string_view name : names) disk.remove(folder / name);
    disk.remove(folder);
  } catch (const Error& failure) {
    notice(fmt::format("{} is no longer needed, but is left: {}", quote_path(folder), failure.what()));
  }
}

void PlacementFiles::erase_records() {
  try {
    system_disk().remove(owner_hint_path(root));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it leads to no drive now.
  }
  for (const std::string_view name : {kKeptManifestName, kOwnerName, kManifestName}) {
    disk.remove(partial_path(root / name));
    disk.remove(root / name);
  }
}

}  // namespace millrace

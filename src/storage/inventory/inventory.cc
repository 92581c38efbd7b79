#include "storage/inventory/inventory.h"

#include <mutex>

#include "base/disk_access.h"
#include "base/error.h"
#include "base/file.h"
#include "storage/checkpoint/deltafin.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/checkpoint/safetensors.h"
#include "storage/inventory/difference.h"
#include "storage/inventory/published.h"

namespace millrace {

namespace {

namespace fs = std::filesystem;

std::optional<Origin> sound_origin(const fs::path& root) try { return read_origin(root); } catch (const Error&) {
  return std::nullopt;
}

void open_source(Inventory& inventory, size_t shard) {
  const Shard& listed = inventory.manifest.catalogue.shards[shard];
  Inventory::Source& source = inventory.sources[shard];
  File file = inventory.shards.open_uncached(listed.file_name);
  const uint64_t header = header_checksum(inventory.shards.open(listed.file_name));
  if (!inventory.is_placed) {
    inventory.manifest.checksums.headers[shard] = header;
  } else if (header != inventory.manifest.checksums.headers[shard] || file.size_bytes() != listed.size_bytes) {
    source.is_foreign = is_sound_shard(inventory.shard_path(shard));
    fail("{} has changed since it was placed; move it out of that folder", quote_path(inventory.shard_path(shard)));
  }
  source.file = std::move(file);
  source.paths = inventory.shards.files_of(listed.file_name);
}

void open_sources(Inventory& inventory) {
  inventory.sources.resize(inventory.manifest.catalogue.shards.size());
  inventory.vouched_stamps.resize(inventory.sources.size());
  for (size_t shard = 0; shard < inventory.sources.size(); ++shard) {
    if (!inventory.has_weights(shard)) continue;
    try {
      if (inventory.shards.has(inventory.manifest.catalogue.shards[shard].file_name)) open_source(inventory, shard);
    } catch (const Error& error) {
      if (!inventory.is_placed) throw;
      inventory.sources[shard].fault = error.what();
    }
  }
}

void open_data_file(Inventory& inventory, size_t drive) {
  Inventory::Drive& found = inventory.drives[drive];
  const fs::path path = inventory.folder_of(drive) / kDataName;
  try {
    if (!is_absent(path)) found.data = File::open_uncached(path);
  } catch (const Error&) {
    // Its bytes may well be there, so the manifest keeps them.
    return;
  }
  const uint64_t file_bytes = found.data ? found.data->size_bytes() : 0;
  PlacedDrive& placed = inventory.manifest.drives[drive];
  inventory.manifest.for_each_stored([&](size_t extent, const ShardRange& range) {
    if (!placed.has_lost(extent, range, file_bytes)) return;
    placed.pages[extent] = kNoPage;
    inventory.cut_off.emplace_back(extent, drive);
    found.lost_bytes += range.size_bytes;
  });
}

void open_drives(Inventory& inventory, std::span<const fs::path> given) {
  auto found_drives = find_drives(inventory.manifest, inventory.root, given);
  for (size_t drive = 0; drive < found_drives.size(); ++drive) {
    PlacedDrive& placed = inventory.manifest.drives[drive];
    const bool was_labelled = found_drives[drive] || placed.capacity_bytes > 0 || !placed.is_empty();
    if (std::optional<FoundDrive>& found_at = found_drives[drive];
        found_at && found_at->ownership == Ownership::kOutdated) {
      inventory.outdated_folder = drive_folder(found_at->path, inventory.manifest.id);
      found_at.reset();
    }
    const Inventory::Drive& found =
        inventory.drives.emplace_back(Inventory::Drive{std::move(found_drives[drive]), placed.path, was_labelled});
    if (!found.found_at) continue;
    placed.path = found.found_at->path;
    open_data_file(inventory, drive);
  }
}

void recall_proven_checksums(Inventory& inventory) {
  Manifest& manifest = inventory.manifest;
  for (size_t shard = 0; shard < inventory.sources.size(); ++shard) {
    const IndexRange extents = manifest.grid.extents_of_shard(shard);
    if (manifest.checksums.knows(extents)) continue;
    const std::optional<PublishedDigest> digest = published_digest(inventory, shard);
    const std::optional<File>& file = inventory.sources[shard].file;
    // A whole shard may be the user's own fine-tune, so it gets the Hub's checksums only once it has matched the Hub's
    // digest.
    if (!digest || (file && file->source() == nullptr && digest->recall_match(*file) != true)) continue;
    const std::vector<uint64_t> proven = digest->recall_checksums(manifest.grid, shard);
    if (!proven.empty()) manifest.checksums.adopt(extents, proven);
  }
}

Inventory list_shards(const fs::path& root, ModelConfig config, bool has_stale_placement) {
  ShardFolder folder(root);
  Catalogue catalogue = read_catalogue(folder, config);
  ExtentGrid grid(catalogue);
  // If the placement is of older weights, so is any checksum table beside it.
  LoadedTable table =
      has_stale_placement ? LoadedTable{{catalogue, grid}} : load_checksum_table(folder, catalogue, grid);
  Inventory inventory{root,
                      std::move(folder),
                      std::move(config),
                      {std::move(catalogue), std::move(grid), std::move(table.checksums)},
                      false,
                      has_stale_placement,
                      std::move(table.fault),
                      sound_origin(root)};
  open_sources(inventory);
  for (size_t shard = 0; shard < inventory.sources.size(); ++shard) {
    if (inventory.sources[shard].file) inventory.vouched_stamps[shard] = inventory.sources[shard].stamp();
  }
  recall_proven_checksums(inventory);
  return inventory;
}

// Whether the folder has since been given a whole other checkpoint. Fails if only its config is another.
bool is_superseded(const Manifest& manifest, const fs::path& root, const ModelConfig& config) {
  const bool fits = catalogue_fits(manifest.catalogue, config);
  if (fits && !holds_other_weights(root, manifest.catalogue, manifest.grid, manifest.checksums)) return false;
  if (has_whole_checkpoint(root, config)) return true;
  if (fits) return false;
  fail("{} describes another model than the one in {}; put back the config.json that was there when it was placed",
       quote_path(metadata_folder(root) / "config.json"), quote_path(root / kManifestName));
}

Change compare_with_placement(const Inventory& inventory, size_t shard, const File& file, BulkWorkers& workers) {
  const Manifest& manifest = inventory.manifest;
  std::map<size_t, Difference> differences;
  Change least = Change::kNone;
  std::mutex mutex;
  workers.for_each(manifest.grid.extents_of_shard(shard), [&](size_t extent, const HostMemory& buffer) {
    const ShardRange range = manifest.grid.range_of(extent);
    const uint64_t known = manifest.checksums.extents[extent];
    if (known == kUnknownChecksum || !inventory.is_in_source(extent)) return range.size_bytes;
    const std::optional<uint64_t> found = try_checksum(file, range.offset, range.size_bytes, buffer);
    if (found == known) return range.size_bytes;
    const auto copy = buffer.bytes().subspan(range.offset % kPageBytes, range.size_bytes);
    const HostMemory other_buffer = make_extent_buffer();
    const std::span<const std::byte> right = inventory.read_from_homes(extent, other_buffer);
    const std::optional difference =
        found && !right.empty() ? std::optional(find_difference(range.offset, copy, right)) : std::nullopt;
    const std::lock_guard lock(mutex);
    if (difference) {
      differences[extent] = *difference;
    } else {
      least = std::max(least, !found || has_hole(copy) ? Change::kAccident : Change::kUnclear);
    }
    return range.size_bytes;
  });
  return std::max(least, judge_differences(differences, manifest.grid, expert_layout(inventory.config.moe)));
}

std::string question_about(const Inventory& inventory, size_t shard, uint64_t stamp) {
  return fmt::format("placement {} shard {} stamp {}", inventory.manifest.id, shard, stamp);
}

// Compares each shard that was touched with the placed weights. True if the folder now holds a whole other checkpoint.
// Fails where it cannot tell which weights are meant. It fills in `vouched_stamps` and `damaged_shards`.
bool shards_supersede_placement(Inventory& inventory, const ByteProgress& progress) {
  const size_t count = inventory.sources.size();
  std::vector<uint64_t> vouched = read_owner(inventory.root, inventory.manifest.id).value_or(Owner()).shard_stamps;
  vouched.resize(count);
  std::vector<uint64_t> stamps(count);
  std::vector<std::optional<Change>> changes(count, Change::kNone);
  uint64_t total_bytes = 0;
  for (size_t shard = 0; shard < count; ++shard) {
    const Inventory::Source& source = inventory.sources[shard];
    if (source.is_foreign) changes[shard] = Change::kUnclear;
    // A download that setup began may be damaged, but it cannot be another checkpoint.
    if (inventory.is_unfinished_download(shard)) continue;
    if (!source.file || (stamps[shard] = source.stamp()) == vouched[shard]) continue;
    const std::optional<uint8_t> verdict = recall_verdict(question_about(inventory, shard, stamps[shard]));
    changes[shard] = verdict ? std::optional(static_cast<Change>(*verdict)) : std::nullopt;
    if (!verdict) total_bytes += source.file->size_bytes();
  }

  std::optional<BulkWorkers> workers;
  std::optional<size_t> doubtful;
  for (size_t shard = 0; shard < count; ++shard) {
    const std::optional<File>& file = inventory.sources[shard].file;
    Change change = changes[shard].value_or(Change::kNone);
    if (!changes[shard] && file) {
      if (!workers) workers.emplace(total_bytes, progress);
      change = compare_with_placement(inventory, shard, *file, *workers);
      // An unclear verdict is not remembered, since a drive that is missing now may settle it later.
      if (change != Change::kUnclear) {
        remember_verdict(question_about(inventory, shard, stamps[shard]), static_cast<uint8_t>(change));
      }
    }
    if (change == Change::kOtherWeights && has_whole_checkpoint(inventory.root, inventory.config)) return true;
    if (change >= Change::kUnclear) {
      doubtful = doubtful.value_or(shard);
    } else if (change == Change::kAccident) {
      inventory.damaged_shards.push_back(fmt::format("{} is damaged, so the placed weights are used; delete that file",
                                                     quote_path(inventory.shard_path(shard))));
    } else {
      inventory.vouched_stamps[shard] = stamps[shard];
    }
  }
  if (!doubtful) return false;
  fail(
      "{} differs from what was placed, so it is unclear which weights are meant; to run the placed ones, move that "
      "file out of the folder, and to run new ones, give them a folder of their own",
      quote_path(inventory.shard_path(*doubtful)));
}

}  // namespace

Inventory take_inventory(const fs::path& root, const InventoryOptions& options) {
  ModelConfig config = options.config != nullptr ? *options.config : read_config(root);
  if (is_absent(root / kManifestName)) return list_shards(root, std::move(config), false);
  Manifest manifest = read_manifest(root / kManifestName);
  if (is_superseded(manifest, root, config)) return list_shards(root, std::move(config), true);

  Inventory inventory{root, root, config, std::move(manifest), true};
  inventory.origin = sound_origin(root);
  open_drives(inventory, options.given_drives);
  open_sources(inventory);
  if (options.compares_shards && shards_supersede_placement(inventory, options.progress)) {
    return list_shards(root, std::move(config), true);
  }
  recall_proven_checksums(inventory);
  return inventory;
}

bool has_whole_checkpoint(const fs::path& root, const ModelConfig& config) try {
  const ShardFolder folder(root);
  const Catalogue catalogue = read_catalogue(folder, config);
  return std::ranges::none_of(catalogue.shards,
                              [&](const Shard& shard) { return folder.loose(shard.file_name) != nullptr; });
} catch (const Error&) {
  return false;
}

std::string command_for(std::string_view name, const fs::path& root) {
  return fmt::format("millrace {} --model-root {}", name, shell_word(real_path(root).native()));
}

uint64_t Inventory::Source::stamp() const {
  uint64_t stamp = 0;
  for (const fs::path& path : paths) stamp += file_stamp(path);
  return stamp;
}

uint64_t Inventory::Source::bytes_freed_by_removing() const {
  uint64_t bytes = 0;
  for (const fs::path& path : paths) bytes += millrace::bytes_freed_by_removing(path);
  return bytes;
}

fs::path Inventory::folder_of(size_t drive) const { return drive_folder(manifest.drives[drive].path, manifest.id); }

bool Inventory::is_unfinished_download(size_t shard) const {
  const std::optional<File>& file = sources[shard].file;
  return file && file->source() != nullptr && !is_deltafin_root(root);
}

DriveSet Inventory::readable_homes(size_t extent) const {
  DriveSet homes = 0;
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    if (drives[drive].data && manifest.drives[drive].holds(extent)) homes |= only_drive(drive);
  }
  return homes;
}

bool Inventory::is_in_source(size_t extent) const {
  const ShardRange& weight = manifest.grid.segment_of(extent).range;
  const std::optional<File>& file = sources[weight.shard].file;
  return file && holds_range(*file, weight);
}

std::span<std::byte> Inventory::read_from_homes(size_t extent, const HostMemory& buffer) const {
  const ShardRange range = manifest.grid.range_of(extent);
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    const std::optional<File>& data = drives[drive].data;
    if (!data || !manifest.drives[drive].holds(extent)) continue;
    const uint64_t offset = home_offset(manifest.drives[drive].pages[extent], range);
    if (try_checksum(*data, offset, range.size_bytes, buffer, manifest.packed[extent]) ==
        manifest.checksums.extents[extent]) {
      return buffer.bytes().subspan(range.offset % kPageBytes, range.size_bytes);
    }
  }
  return {};
}

std::string Inventory::describe_loss(size_t drive) const {
  const Drive& found = drives[drive];
  const bool is_empty = manifest.drives[drive].is_empty();
  const char* fault = !found.is_present() && !is_empty                     ? "is missing"
                      : !found.data && (found.lost_bytes > 0 || !is_empty) ? "has no readable data file"
                      : found.lost_bytes > 0                               ? "has lost a part of its data"
                                                                           : nullptr;
  return fault == nullptr ? "" : fmt::format("the drive {} {}", quote_path(manifest.drives[drive].path), fault);
}

std::string Inventory::refetch_command() const {
  std::string command = command_for("setup", root);
  const auto stays = [&](size_t drive) { return manifest.drives[drive].bytes_per_second > 0; };
  std::string present;
  bool lacks_drive = false;
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    lacks_drive |= !drives[drive].is_present() && !manifest.drives[drive].is_empty();
    if (!stays(drive)) continue;
    if (drives[drive].is_present() && !drives[drive].is_shared()) {
      present += " --drive " + shell_word(manifest.drives[drive].path.native());
    } else {
      lacks_drive = true;
    }
  }
  return !lacks_drive ? command : command + (present.empty() ? " --drive NEW_FOLDER" : present);
}

void Inventory::fail_lost(size_t extent) const {
  const ShardSegment& segment = manifest.grid.segment_of(extent);
  const std::string weight = name_of(segment, manifest.catalogue);
  const std::string shard = quote_path(shard_path(segment.range.shard));
  DriveSet homes = manifest.homes_of(extent);
  for (const auto& [lost, drive] : cut_off) homes |= lost == extent ? only_drive(drive) : 0;
  if (homes != 0) {
    if (!outdated_folder.empty() && std::ranges::none_of(drives, &Drive::is_own))
      fail_out_of_date(root, outdated_folder);
    const auto drive = static_cast<size_t>(std::countr_zero(homes));
    fail("{}, and {} {}has no other home; {}put back {}, or to fetch only what is lost, run {}", describe_loss(drive),
         weight, drives[drive].is_present() ? "was lost from its drive and " : "",
         drives[drive].is_present() ? "" : "connect the drive (and give millrace place its path if that is new), ",
         shard, refetch_command());
  }
  if (const std::string& fault = sources[segment.range.shard].fault; !fault.empty()) {
    fail("{} is on no drive, and {}", weight, fault);
  }
  if (shards.may_be_partial()) {
    fail("{} is not in {}; to fetch only what is missing, run {}", weight, quote_path(root), refetch_command());
  }
  fail("{} is not placed yet and {} is missing; put it back", weight, shard);
}

std::string Inventory::stale_remedy() const {
  std::string paths;
  const Manifest stale = read_manifest(root / kManifestName);
  for (const std::optional<FoundDrive>& drive : find_drives(stale, root)) {
    if (drive && drive->ownership == Ownership::kOwn)
      paths += " " + shell_word(drive_folder(drive->path, stale.id).native());
  }
  for (const std::string_view name : {kChecksumTableName, kOwnerName, kManifestName}) {
    if (!is_absent(root / name)) paths += " " + shell_word((real_path(root) / name).native());
  }
  return "to give up the old ones, run rm -r" + paths;
}

void Inventory::fail_stale() const {
  fail("{} holds other weights than were placed; {}", quote_path(root), stale_remedy());
}

void Inventory::check_drives_are_own() const {
  check_no_drive_is_shared();
  std::string options;
  std::optional<size_t> doubtful;
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    if (manifest.drives[drive].bytes_per_second == 0) continue;
    options += " --drive " + shell_word(manifest.drives[drive].path.native());
    if (drives[drive].is_present() && !drives[drive].is_own()) doubtful = drive;
  }
  if (!doubtful) return;
  fail("the drive {} may belong to another copy of {}; if there is none, run {}{}",
       quote_path(manifest.drives[*doubtful].path), quote_path(root), command_for("place", root), options);
}

void Inventory::check_no_drive_is_shared() const {
  for (const Drive& drive : drives) {
    if (drive.found_at && drive.is_shared()) throw Error(drive.found_at->why_shared);
  }
}

}  // namespace millrace

#include "storage/placement/placement_files.h"

#include <array>
#include <random>

#include "base/checksum.h"
#include "base/error.h"
#include "checkpoint/model_folder.h"
#include "storage/packs/pack_file.h"
#include "storage/placement/drive_folder.h"
#include "storage/placement/extent_io.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 4> kModelFiles = {"config.json", "generation_config.json", "tiktoken.model",
                                                         "tokenizer_config.json"};
constexpr uint64_t kMaxModelFileBytes = 256 * kMiB;

Manifest new_manifest(const ShardFolder& folder, const ModelConfig& config, const Notice& notice) {
  Catalogue catalogue = read_catalogue(folder, config);
  ExtentGrid grid(catalogue);
  LoadedTable table = load_checksum_table(folder, catalogue, grid);
  if (!table.fault.empty()) notice(table.fault + "; the shards are taken as they are");
  for (size_t shard = 0; shard < catalogue.shards.size(); ++shard) {
    if (grid.extents_of_shard(shard).size() == 0) continue;
    table.checksums.headers[shard] = header_checksum(folder.open(catalogue.shards[shard].file_name));
  }
  return {std::move(catalogue), std::move(grid), std::move(table.checksums), new_random_id()};
}

Manifest load_manifest(const ShardFolder& folder, const ModelConfig& config, const Notice& notice) {
  const fs::path& root = folder.root();
  if (is_absent(root / kManifestName)) return new_manifest(folder, config, notice);
  Manifest manifest = read_manifest(root / kManifestName);
  if (is_superseded(manifest, root, config)) {
    fail("{} holds other weights than were placed; to give up the old ones, delete {} and the folder {} on each drive",
         quote_path(root), quote_path(root / kManifestName), quote_path(drive_folder({}, manifest.id)));
  }
  if (is_drive_folder(root)) {
    fail("{} is a drive's folder; copy all its files but {} and {} to a new folder, and give that as --model-root",
         quote_path(root), quote(kDataName), quote(kLabelName));
  }
  return manifest;
}

// Only damage leaves data without a sound label, and the checksums will tell if it is another drive's.
bool has_lost_its_label(const PlacedDrive& drive, uint64_t placement_id) {
  std::error_code ignored;
  return !read_drive_id(drive.path, placement_id) &&
         fs::is_regular_file(drive_folder(drive.path, placement_id) / kDataName, ignored);
}

std::string read_whole_file(const fs::path& path) {
  const File file = File::open(path);
  if (file.size_bytes() > kMaxModelFileBytes) {
    fail("{} is larger than the limit of {}; check that it is the right file", quote_path(path),
         format_bytes(kMaxModelFileBytes));
  }
  std::string content(file.size_bytes(), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(content)));
  return content;
}

}  // namespace

uint64_t new_random_id() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

PlacementFiles::PlacementFiles(const fs::path& model_root, std::span<const fs::path> first_choices,
                               DiskAccess& used_disk, Notice on_notice)
    : root(model_root),
      shards(model_root),
      disk(used_disk),
      notice(on_notice ? std::move(on_notice) : [](const std::string&) {}),
      config(read_config(model_root)),
      manifest(load_manifest(shards, config, notice)),
      drives(manifest.drives.size()) {
  for (const fs::path& path : first_choices) check_up_to_date(manifest, root, path);
  const auto paths = find_drives(manifest, root, first_choices);
  for (size_t drive = 0; drive < paths.size(); ++drive) {
    PlacedDrive& placed = manifest.drives[drive];
    if (!paths[drive] && !has_lost_its_label(placed, manifest.id)) continue;
    const fs::path path = paths[drive].value_or(placed.path);
    check_up_to_date(manifest, root, path);
    if (!paths[drive]) manifest.settled = false;
    has_unrecorded_changes |= path != placed.path;
    placed.path = path;
    drives[drive].is_present = true;
    open_data_file(drive);
  }
  open_sources();
}

void PlacementFiles::open_data_file(size_t drive) {
  const fs::path path = folder_of(drive) / kDataName;
  std::optional<File>& data = drives[drive].data;
  if (!is_absent(path)) data = File::open_uncached(path);
  const uint64_t file_bytes = data ? data->size_bytes() : 0;
  PlacedDrive& placed = manifest.drives[drive];
  uint64_t lost_bytes = 0;
  manifest.for_each_stored([&](size_t extent, const ShardRange& range) {
    if (!placed.has_lost(extent, range, file_bytes)) return;
    placed.pages[extent] = kNoPage;
    cut_off_extents_.push_back(extent);
    lost_bytes += range.size_bytes;
  });
  if (lost_bytes == 0) return;
  manifest.settled = false;
  notice(fmt::format("{} has lost {} of its weights", quote_path(path), format_bytes(lost_bytes)));
}

void PlacementFiles::open_sources() {
  sources.resize(manifest.catalogue.shards.size());
  for (size_t shard = 0; shard < sources.size(); ++shard) {
    const fs::path path = shard_path(shard);
    const std::string& name = manifest.catalogue.shards[shard].file_name;
    if (manifest.grid.extents_of_shard(shard).size() == 0 || !shards.has(name)) continue;
    try {
      const uint64_t header = header_checksum(shards.open(name));
      File file = shards.open_uncached(name);
      if (header != manifest.checksums.headers[shard] ||
          file.size_bytes() != manifest.catalogue.shards[shard].size_bytes) {
        fail("{} has changed since it was placed; download it again, or delete it", quote_path(path));
      }
      sources[shard].file = std::move(file);
      sources[shard].paths = shards.files_of(name);
    } catch (const Error& error) {
      sources[shard].fault = error.what();
    }
  }
}

uint64_t PlacementFiles::Source::bytes_freed_by_removing() const {
  uint64_t bytes = 0;
  for (const fs::path& path : paths) bytes += millrace::bytes_freed_by_removing(path);
  return bytes;
}

bool PlacementFiles::is_in_source(size_t extent) const {
  const ShardRange& weight = manifest.grid.segment_of(extent).range;
  return sources[weight.shard].file && holds_range(*sources[weight.shard].file, weight);
}

File PlacementFiles::open_for_writing(size_t drive) {
  const PlacedDrive& placed = manifest.drives[drive];
  const fs::path folder = folder_of(drive);
  if (read_drive_id(placed.path, manifest.id) != placed.id) {
    disk.create_folder(folder);
    disk.replace(folder / kLabelName, encode_label(manifest.id, placed.id));
  }
  File file = disk.open_for_update(folder / kDataName);
  drives[drive] = {true, File::open_uncached(folder / kDataName)};
  return file;
}

fs::path PlacementFiles::folder_of(size_t drive) const {
  return drive_folder(manifest.drives[drive].path, manifest.id);
}

void PlacementFiles::add_drive(PlacedDrive placed, bool is_present) {
  if (drives.size() == kMaxRecordedDrives) {
    fail("the placement would list more than {} drives, old and new; finish placing on the last ones first",
         kMaxRecordedDrives);
  }
  placed.pages.assign(manifest.grid.size(), kNoPage);
  manifest.drives.push_back(std::move(placed));
  drives.push_back({is_present});
}

void PlacementFiles::forget_drive(size_t drive) {
  manifest.drives.erase(manifest.drives.begin() + static_cast<ptrdiff_t>(drive));
  drives.erase(drives.begin() + static_cast<ptrdiff_t>(drive));
}

void PlacementFiles::check_nothing_is_lost() const {
  DriveSet readable = 0;
  for (size_t drive = 0; drive < drives.size(); ++drive) readable |= drives[drive].data ? only_drive(drive) : 0;
  const bool may_be_partial = shards.may_be_partial();
  manifest.grid.for_each([&](size_t extent, const ShardRange& range) {
    const Source& source = sources[range.shard];
    const DriveSet homes = manifest.homes_of(extent);
    if ((homes & readable) != 0 || is_in_source(extent) || (homes == 0 && may_be_partial)) return;
    const std::string weight = name_of(manifest.grid.segment_of(extent), manifest.catalogue);
    if (!source.fault.empty()) fail("{} is on no drive, and {}", weight, source.fault);
    const std::string shard = quote_path(shard_path(range.shard));
    if (homes == 0) fail("{} is on no drive, and {} is missing; put it back", weight, shard);
    fail("the drive {} is missing, and {} has no other home; connect the drive and give its path, or put back {}",
         quote_path(manifest.drives[std::countr_zero(homes)].path), weight, shard);
  });
}

void PlacementFiles::check_no_only_copy_is_cut_off() const {
  for (const size_t extent : cut_off_extents_) {
    if (has_copy(extent)) continue;
    fail("{} was lost from its drive and has no other copy; give the complete drive, or run millrace setup to fetch it",
         name_of(manifest.grid.segment_of(extent), manifest.catalogue));
  }
}

PlacementFiles::GoodCopy PlacementFiles::read_good_copy(size_t extent, const HostMemory& buffer) const {
  const ShardRange range = manifest.grid.range_of(extent);
  const uint64_t known = manifest.checksums.extents[extent];
  const auto bytes = buffer.bytes().subspan(range.offset % kPageBytes, range.size_bytes);
  std::string bad_files;
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    const std::optional<File>& data = drives[drive].data;
    if (!data || !manifest.drives[drive].holds(extent)) continue;
    const uint64_t offset = home_offset(manifest.drives[drive].pages[extent], range);
    if (try_checksum(*data, offset, range.size_bytes, buffer, manifest.packed[extent]) == known) return {bytes, known};
    bad_files += (bad_files.empty() ? "" : " and ") + quote_path(data->path());
  }
  if (const std::optional<File>& source = sources[range.shard].file; source && holds_range(*source, range)) {
    const uint64_t checksum = checksum_of(read_extent(*source, range.offset, range.size_bytes, buffer));
    if (known == kUnknownChecksum || checksum == known) return {bytes, checksum, checksum == known};
    bad_files += (bad_files.empty() ? "" : " and ") + quote_path(source->path());
  }
  fail("{} is damaged or unreadable in {}; check the drive, or download {} again",
       name_of(manifest.grid.segment_of(extent), manifest.catalogue), bad_files, quote_path(shard_path(range.shard)));
}

ScaleRun PlacementFiles::scales_of(size_t extent) const {
  const ShardSegment& segment = manifest.grid.segment_of(extent);
  if (segment.kind != ShardSegment::Kind::kExpert) return {};
  const ShardRange range = manifest.grid.range_of(segment, extent);
  return scales_within(expert_layout(config.moe), range.offset - segment.range.offset, range.size_bytes);
}

void PlacementFiles::commit() {
  ++manifest.generation;
  std::string content = encode_manifest(manifest);
  disk.replace(root / kManifestName, content);
  write_spares(std::move(content));
}

void PlacementFiles::for_each_spare_folder(const std::function<void(const fs::path& folder)>& write) {
  for (size_t drive = 0; drive < drives.size(); ++drive) {
    const PlacedDrive& placed = manifest.drives[drive];
    if (!drives[drive].data || placed.bytes_per_second == 0) continue;
    try {
      write(folder_of(drive));
    } catch (const Error& error) {
      if (drives_without_spare_.insert(placed.id).second) notice(fmt::format("no spare was made: {}", error.what()));
    }
  }
}

void PlacementFiles::write_spares(std::string content) {
  for_each_spare_folder([&](const fs::path& folder) {
    if (peek_generation(folder / kManifestName) == manifest.generation) return;
    if (content.empty()) content = encode_manifest(manifest);
    disk.replace(folder / kManifestName, content);
  });
}

void PlacementFiles::write_spare_manifests() { write_spares({}); }

void PlacementFiles::write_spare_model_files() {
  for_each_spare_folder([&](const fs::path& folder) {
    for (const std::string_view name : kModelFiles) {
      if (is_absent(metadata_folder(root) / name)) continue;
      const std::string content = read_whole_file(metadata_folder(root) / name);
      if (is_absent(folder / name) || read_whole_file(folder / name) != content) disk.replace(folder / name, content);
    }
  });
}

void PlacementFiles::erase_drive(size_t drive) {
  const fs::path folder = folder_of(drive);
  // Another drive may lie at a missing one's path. What a kill left of a folder has neither label nor data.
  const bool is_litter = !is_absent(folder) && is_absent(folder / kLabelName) && is_absent(folder / kDataName);
  if (!drives[drive].is_present && !is_litter) return;
  drives[drive].data.reset();
  std::vector<std::string_view> names(kModelFiles.begin(), kModelFiles.end());
  // The label goes last, so that a run after a kill knows the rest for its own.
  names.insert(names.end(), {kManifestName, kDataName, kLabelName});
  try {
    remove_pack_files(folder / kPackFolderName, "", disk);
    for (const std::string_view name : names) {
      disk.remove(partial_path(folder / name));
      disk.remove(folder / name);
    }
    disk.remove(folder);
  } catch (const Error& failure) {
    notice(fmt::format("{} is no longer needed, but is left: {}", quote_path(folder), failure.what()));
  }
}

}  // namespace millrace

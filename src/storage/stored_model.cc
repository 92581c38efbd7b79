#include "storage/stored_model.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "checkpoint/model_folder.h"
#include "storage/packs/pack_file.h"
#include "storage/packs/packed_model.h"
#include "storage/placement/drive_folder.h"
#include "storage/placement/extent_io.h"
#include "storage/placement/locks.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

// Shards in place are a placement with no drives, so one map serves both.
class StoredMap final : public WeightMap {
 public:
  StoredMap(fs::path root, std::unique_ptr<ReaderLock> lock, Manifest manifest)
      : root_(std::move(root)),
        lock_(std::move(lock)),
        manifest_(std::move(manifest)),
        data_files_(manifest_.drives.size()),
        sources_(manifest_.catalogue.shards.size()),
        mirrors_(manifest_.catalogue.shards.size()),
        pack_folders_{{root_ / kPackFolderName}} {}

  const std::vector<DriveInfo>& drives() const override { return drives_; }
  const std::vector<PackFolder>& pack_folders() const { return pack_folders_; }

  std::vector<Extent> extents_of(const ShardRange& range) const override {
    const IndexRange indices = manifest_.grid.extents_of(range);
    if (indices.size() == 0) return {};
    const ShardSegment& segment = manifest_.grid.segment_of(indices.first);
    std::vector<Extent> extents;
    extents.reserve(indices.size());
    for (size_t index = indices.first; index < indices.end; ++index) {
      const ShardRange part = manifest_.grid.range_of(segment, index);
      Extent& extent = extents.emplace_back(Extent{part.offset, part.size_bytes});
      if (checksums().extents[index] != kUnknownChecksum) extent.checksum = checksums().extents[index];
      const auto add_home = [&](const Home& file, uint64_t offset, uint32_t packed_bytes = 0) {
        extent.homes.push_back({file.drive, file.file, offset, packed_bytes});
      };
      for_each_drive(manifest_.homes_of(index) & found_, [&](size_t drive) {
        add_home(data_files_[drive], home_offset(manifest_.drives[drive].pages[index], part), manifest_.packed[index]);
      });
      // The shards may share a placed drive or lie on a slow disk, so they only stand in.
      if (extent.homes.empty() && sources_[part.shard].file) add_home(sources_[part.shard], part.offset);
      for (const Home& mirror : mirrors_[part.shard]) add_home(mirror, part.offset);
    }
    return extents;
  }

  void open_shards() {
    for (size_t shard = 0; shard < sources_.size(); ++shard) {
      if (has_weights(shard)) add_source(shard, File::open_uncached(root_ / shards()[shard].file_name));
    }
  }

  void open_placed_drives(const Notice& notice) {
    const auto paths = find_drives(manifest_, root_);
    for (size_t drive = 0; drive < paths.size(); ++drive) {
      if (paths[drive]) check_up_to_date(manifest_, root_, *paths[drive]);
      if (manifest_.drives[drive].is_empty()) continue;
      const std::string fault = paths[drive] ? open_data_file(drive, *paths[drive]) : "is missing";
      if (!fault.empty()) {
        losses_[drive] =
            fmt::format("the drive {} {}", quote_path(paths[drive].value_or(manifest_.drives[drive].path)), fault);
      }
    }
    for (size_t shard = 0; shard < sources_.size(); ++shard) {
      if (first_unplaced(manifest_.grid.extents_of_shard(shard))) open_stand_in(shard, notice);
    }
  }

  void add_mirror(const fs::path& folder, const Notice& notice) {
    const auto drive = static_cast<uint32_t>(drives_.size());
    const std::vector<std::string> names = list_folder(folder);
    std::vector<std::string> faults;
    for (size_t shard = 0; shard < mirrors_.size(); ++shard) {
      const std::string& name = shards()[shard].file_name;
      if (!has_weights(shard) || !std::binary_search(names.begin(), names.end(), name)) continue;
      try {
        File file = open_copy(shard, folder / name);
        if (drives_.size() == drive) drives_.push_back({folder.native(), true});
        mirrors_[shard].push_back(on_drive(drive, std::move(file)));
      } catch (const Error& error) {
        faults.emplace_back(error.what());
      }
    }
    if (drives_.size() == drive) {
      fail("the mirror {} has no usable copy of a shard{}", quote_path(folder),
           faults.empty() ? "; copy some of the model's shards into it" : ": " + faults.front());
    }
    add_pack_folder(folder, drive, 0);
    for (const std::string& fault : faults) notice("left out of the mirror: " + fault);
  }

  void check_every_weight_has_a_home(const Notice& notice) const {
    for (const ShardSegment& segment : manifest_.grid.segments()) {
      const size_t shard = segment.range.shard;
      if (segment.kind == ShardSegment::Kind::kFiller || sources_[shard].file || !mirrors_[shard].empty()) continue;
      const std::optional<size_t> lost = first_unplaced(segment.extents);
      if (!lost) continue;
      const std::string weight = name_of(segment, manifest_.catalogue);
      const std::string shard_path = quote_path(root_ / shards()[shard].file_name);
      const DriveSet homes = manifest_.homes_of(*lost);
      if (homes == 0) fail("{} is not placed yet and {} is missing or changed; put it back", weight, shard_path);
      fail("{}, and {} has no other home; connect the drive and give millrace place its path, or put back {}",
           losses_.at(std::countr_zero(homes)), weight, shard_path);
    }
    for (const auto& [drive, loss] : losses_) {
      notice(loss + ", so its weights are read from their other homes; connect it, or run millrace place without it");
    }
  }

 private:
  const std::vector<Shard>& shards() const { return manifest_.catalogue.shards; }
  const Checksums& checksums() const { return manifest_.checksums; }
  bool has_weights(size_t shard) const { return manifest_.grid.extents_of_shard(shard).size() > 0; }

  std::optional<size_t> first_unplaced(IndexRange extents) const {
    for (size_t extent = extents.first; extent < extents.end; ++extent) {
      if ((manifest_.homes_of(extent) & found_) == 0) return extent;
    }
    return std::nullopt;
  }

  Home on_drive(uint32_t drive, File file) {
    drives_[drive].bypasses_cache &= file.bypasses_cache();
    return {drive, std::make_shared<File>(std::move(file))};
  }

  void add_pack_folder(const fs::path& parent, uint32_t drive, double bytes_per_second) {
    std::error_code ignored;
    const PackFolder folder{parent / kPackFolderName, drive, bytes_per_second};
    if (!fs::equivalent(parent, root_, ignored)) {
      pack_folders_.push_back(folder);
    } else if (!pack_folders_.front().drive) {
      pack_folders_.front() = folder;
    }
  }

  // Returns what is wrong with the drive, or nothing.
  std::string open_data_file(size_t drive, const fs::path& path) try {
    const PlacedDrive& placed = manifest_.drives[drive];
    File file = File::open_uncached(drive_folder(path, manifest_.id) / kDataName);
    const uint64_t file_pages = file.size_bytes() / kPageBytes;
    for (const PageNumber page : placed.pages) {
      if (page != kNoPage && page >= file_pages) return "has lost a part of its data";
    }
    drives_.push_back({path.native(), true, placed.bytes_per_second});
    data_files_[drive] = on_drive(static_cast<uint32_t>(drives_.size() - 1), std::move(file));
    add_pack_folder(drive_folder(path, manifest_.id), data_files_[drive].drive, placed.bytes_per_second);
    found_ |= only_drive(drive);
    return {};
  } catch (const Error&) {
    return "has no readable data file";
  }

  // A Hub cache's links can lead to several devices.
  void add_source(size_t shard, File file) {
    const uint64_t device = device_of(file.path());
    const auto [entry, is_new] = source_drives_.emplace(device, drives_.size());
    if (is_new) {
      std::error_code ignored;
      const fs::path folder = device == device_of(root_) ? root_ : fs::canonical(file.path(), ignored).parent_path();
      drives_.push_back({folder.native(), true});
    }
    sources_[shard] = on_drive(entry->second, std::move(file));
  }

  void open_stand_in(size_t shard, const Notice& notice) {
    const fs::path path = root_ / shards()[shard].file_name;
    try {
      if (!is_absent(path)) add_source(shard, open_copy(shard, path));
    } catch (const Error& error) {
      notice(fmt::format("not used: {}", error.what()));
    }
  }

  // Fails unless the file is a copy of the shard, as far as that shows without reading it all.
  File open_copy(size_t shard, const fs::path& path) const {
    constexpr std::string_view kRemedy = "copy or download it again";
    const uint64_t header = header_checksum(path);
    File file = File::open_uncached(path);
    if (file.size_bytes() != shards()[shard].size_bytes) {
      fail("{} has {} bytes, not {}; {}", quote_path(path), file.size_bytes(), shards()[shard].size_bytes, kRemedy);
    }
    const uint64_t known = checksums().headers[shard];
    if (header != (known != kUnknownChecksum ? known : header_checksum(root_ / shards()[shard].file_name))) {
      fail("{} has another header than the model's shard; {}", quote_path(path), kRemedy);
    }
    // Without checksums, no read would notice another checkpoint of the same shape.
    const IndexRange extents = manifest_.grid.extents_of_shard(shard);
    if (sources_[shard].file && !checksums().knows(extents)) {
      const ShardRange sample = manifest_.grid.range_of(extents.first + extents.size() / 2);
      const HostMemory buffer = make_extent_buffer();
      if (try_checksum(file, sample.offset, sample.size_bytes, buffer) !=
          try_checksum(*sources_[shard].file, sample.offset, sample.size_bytes, buffer)) {
        fail("{} holds other weights than the model's shard; {}", quote_path(path), kRemedy);
      }
    }
    return file;
  }

  fs::path root_;
  std::unique_ptr<ReaderLock> lock_;
  Manifest manifest_;
  std::vector<DriveInfo> drives_;

  // These homes stand for whole files.
  std::vector<Home> data_files_;            // [placed drive]
  std::vector<Home> sources_;               // [shard]
  std::vector<std::vector<Home>> mirrors_;  // [shard]
  std::vector<PackFolder> pack_folders_;

  DriveSet found_ = 0;                          // Of the placed drives.
  std::map<size_t, std::string> losses_;        // For a placed drive, what happened to it.
  std::map<uint64_t, uint32_t> source_drives_;  // By device.
};

std::optional<Manifest> read_placement(const fs::path& root, const ModelConfig& config, const Notice& notice) {
  if (is_absent(root / kManifestName)) return std::nullopt;
  Manifest manifest = read_manifest(root / kManifestName);
  if (is_superseded(manifest, root, config)) {
    notice(fmt::format("{} is stale and not used: the shards now hold other weights; run millrace place",
                       quote_path(root / kManifestName)));
    return std::nullopt;
  }
  if (!manifest.settled) {
    notice(fmt::format("the placement of {} is unfinished{}; run millrace place again, or pack if that was stopped",
                       quote_path(root),
                       manifest.checksums.knows({0, manifest.grid.size()}) ? "" : ", and some reads are unchecked"));
  }
  return manifest;
}

Manifest describe_shards(const fs::path& root, const ModelConfig& config, const Notice& notice) {
  Catalogue catalogue = read_catalogue(root, config);
  ExtentGrid grid(catalogue);
  LoadedTable table = load_checksum_table(root, catalogue, grid);
  if (!table.checksums.knows({0, grid.size()})) {
    const auto& known = table.checksums.extents;
    const bool knows_some = std::any_of(known.begin(), known.end(), [](auto sum) { return sum != kUnknownChecksum; });
    notice(fmt::format("{}{}reads are unchecked; run millrace index --model-root {} to check them",
                       table.fault.empty() ? "" : table.fault + ", so ", knows_some ? "some " : "", quote_path(root)));
  }
  return {std::move(catalogue), std::move(grid), std::move(table.checksums)};
}

}  // namespace

StoredModel open_stored_model(const fs::path& model_root, std::span<const fs::path> mirrors, const Notice& notice,
                              MatrixForm spine, const Cancellation& cancellation, const ByteProgress& progress,
                              const DownloadOptions& /*downloads*/) {
  // Held back, so that a model that fails to open gives its error alone.
  std::vector<std::string> lines;
  const Notice keep = [&](const std::string& line) { lines.push_back(line); };

  StoredModel model{read_config(model_root)};
  auto lock = std::make_unique<ReaderLock>(model_root);
  std::optional<Manifest> placement = read_placement(model_root, model.config, keep);
  const bool is_placed = placement.has_value();
  Manifest manifest = placement ? std::move(*placement) : describe_shards(model_root, model.config, keep);
  model.catalogue = manifest.catalogue;
  const auto map = std::make_shared<StoredMap>(model_root, std::move(lock), std::move(manifest));
  if (is_placed) {
    map->open_placed_drives(keep);
  } else {
    map->open_shards();
  }
  for (const fs::path& mirror : mirrors) map->add_mirror(mirror, keep);
  map->check_every_weight_has_a_home(keep);
  model.map = map;
  model.pack_folders = map->pack_folders();
  if (spine != MatrixForm::kShipped) model = with_packs(std::move(model), spine, keep, cancellation, progress);
  if (notice) std::for_each(lines.begin(), lines.end(), notice);
  return model;
}

}  // namespace millrace

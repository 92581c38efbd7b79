#include "storage/stored_model.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "checkpoint/deltafin.h"
#include "storage/downloads/downloading_map.h"
#include "storage/packs/pack_file.h"
#include "storage/packs/packed_model.h"
#include "storage/placement/drive_folder.h"
#include "storage/placement/extent_io.h"
#include "storage/placement/locks.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCopyAgain = "copy or download it again";

// Shards in place are a placement with no drives, so one map serves both. It gives no home to what a partial
// installation lacks.
class StoredMap final : public WeightMap {
 public:
  StoredMap(ShardFolder folder, std::unique_ptr<ReaderLock> lock, Manifest manifest)
      : folder_(std::move(folder)),
        root_(folder_.root()),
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
      if (extent.homes.empty() && holds(sources_[part.shard], segment)) add_home(sources_[part.shard], part.offset);
      for (const Home& mirror : mirrors_[part.shard]) {
        if (holds(mirror, segment)) add_home(mirror, part.offset);
      }
    }
    return extents;
  }

  void open_shards() {
    for (size_t shard = 0; shard < sources_.size(); ++shard) {
      if (has_weights(shard)) add_source(shard, folder_.open_uncached(shards()[shard].file_name));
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
    const auto add_copy = [&](size_t shard, const auto& open) {
      try {
        File file = open();
        if (drives_.size() == drive) drives_.push_back({folder.native(), true});
        mirrors_[shard].push_back(on_drive(drive, std::move(file)));
      } catch (const Error& error) {
        faults.emplace_back(error.what());
      }
    };
    const auto experts = find_loose_experts(folder, manifest_.catalogue);
    for (size_t shard = 0; shard < mirrors_.size(); ++shard) {
      const std::string& name = shards()[shard].file_name;
      if (has_weights(shard) && std::binary_search(names.begin(), names.end(), name)) {
        add_copy(shard, [&] { return open_copy(shard, ShardFolder(folder)); });
      } else if (!experts[shard].empty()) {
        add_copy(shard, [&] { return open_loose_experts(shard, folder, experts[shard]); });
      }
    }
    if (drives_.size() == drive) {
      fail("the mirror {} has no usable copy of a shard{}", quote_path(folder),
           faults.empty() ? "; copy some of the model's shards, or of Deltafin's expert files, into it"
                          : ": " + faults.front());
    }
    add_pack_folder(folder, drive, 0);
    for (const std::string& fault : faults) notice("left out of the mirror: " + fault);
  }

  // Returns whether some experts are yet to be downloaded.
  bool check_every_weight_has_a_home(const Notice& notice) const {
    const bool may_be_partial = folder_.may_be_partial();
    bool lacks_experts = false;
    for (const ShardSegment& segment : manifest_.grid.segments()) {
      const size_t shard = segment.range.shard;
      const auto has_it = [&](const Home& copy) { return holds(copy, segment); };
      if (segment.kind == ShardSegment::Kind::kFiller || has_it(sources_[shard]) ||
          std::any_of(mirrors_[shard].begin(), mirrors_[shard].end(), has_it)) {
        continue;
      }
      const std::optional<size_t> lost = first_unplaced(segment.extents);
      if (!lost) continue;
      const DriveSet homes = manifest_.homes_of(*lost);
      if (homes == 0 && may_be_partial && segment.kind == ShardSegment::Kind::kExpert) {
        lacks_experts = true;
        continue;
      }
      const std::string weight = name_of(segment, manifest_.catalogue);
      const std::string shard_path = quote_path(root_ / shards()[shard].file_name);
      if (homes == 0 && may_be_partial) {
        fail("{} is not in {}; run millrace setup there, which fetches only what is missing", weight,
             quote_path(root_));
      }
      if (homes == 0) fail("{} is not placed yet and {} is missing or changed; put it back", weight, shard_path);
      fail("{}, and {} has no other home; connect the drive and give millrace place its path, or put back {}",
           losses_.at(std::countr_zero(homes)), weight, shard_path);
    }
    for (const auto& [drive, loss] : losses_) {
      notice(loss + ", so its weights are read from their other homes; connect it, or run millrace place without it");
    }
    return lacks_experts;
  }

 private:
  const std::vector<Shard>& shards() const { return manifest_.catalogue.shards; }
  const Checksums& checksums() const { return manifest_.checksums; }
  bool has_weights(size_t shard) const { return manifest_.grid.extents_of_shard(shard).size() > 0; }

  static bool holds(const Home& copy, const ShardSegment& weight) {
    return copy.file && holds_range(*copy.file, weight.range);
  }

  std::optional<size_t> first_unplaced(IndexRange extents) const {
    for (size_t extent = extents.first; extent < extents.end; ++extent) {
      if ((manifest_.homes_of(extent) & found_) == 0) return extent;
    }
    return std::nullopt;
  }

  Home on_drive(uint32_t drive, File file) {
    drives_[drive].bypasses_cache &= file.bypasses_cache();
    if (file.source() != nullptr) drives_[drive].kind = DriveKind::kLoose;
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
    bool is_short = false;
    manifest_.for_each_stored([&, file_bytes = file.size_bytes()](size_t extent, const ShardRange& stored) {
      is_short |= placed.has_lost(extent, stored, file_bytes);
    });
    if (is_short) return "has lost a part of its data";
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
    const uint64_t device = device_of(file.source() != nullptr ? root_ : file.path());
    const auto [entry, is_new] = source_drives_.emplace(device, drives_.size());
    if (is_new) {
      std::error_code ignored;
      const fs::path folder = device == device_of(root_) ? root_ : fs::canonical(file.path(), ignored).parent_path();
      drives_.push_back({folder.native(), true});
    }
    sources_[shard] = on_drive(entry->second, std::move(file));
  }

  void open_stand_in(size_t shard, const Notice& notice) {
    try {
      if (folder_.has(shards()[shard].file_name)) add_source(shard, open_copy(shard, folder_));
    } catch (const Error& error) {
      notice(fmt::format("not used: {}", error.what()));
    }
  }

  // Fails unless the file is a copy of the shard, as far as that shows without reading it all.
  File open_copy(size_t shard, const ShardFolder& folder) const {
    const std::string& name = shards()[shard].file_name;
    const uint64_t header = header_checksum(folder.open(name));
    File file = folder.open_uncached(name);
    if (file.size_bytes() != shards()[shard].size_bytes) {
      fail("{} has {} bytes, not {}; {}", quote_path(file.path()), file.size_bytes(), shards()[shard].size_bytes,
           kCopyAgain);
    }
    const uint64_t known = checksums().headers[shard];
    // A Deltafin installation's headers are made anew, so only its weights can be compared with the Hub's shards.
    if (header != (known != kUnknownChecksum ? known : header_checksum(folder_.open(name))) &&
        !is_deltafin_root(root_)) {
      fail("{} has another header than the model's shard; {}", quote_path(file.path()), kCopyAgain);
    }
    const IndexRange extents = manifest_.grid.extents_of_shard(shard);
    compare_sample(file, extents.first + extents.size() / 2, file.path());
    return file;
  }

  File open_loose_experts(size_t shard, const fs::path& folder, const std::vector<LooseShard::Piece>& experts) const {
    const fs::path name = folder / shards()[shard].file_name;
    File file = File::over(name, std::make_shared<LooseShard>(name, shards()[shard].size_bytes, "", experts));
    const LooseShard::Piece& first = experts.front();
    compare_sample(file, manifest_.grid.extents_of({static_cast<uint32_t>(shard), first.offset, 1}).first, first.path);
    return file;
  }

  // Without checksums, no read would notice another checkpoint of the same shape.
  void compare_sample(const File& copy, size_t extent, const fs::path& path) const {
    const ShardRange sample = manifest_.grid.range_of(extent);
    const std::shared_ptr<const File>& own = sources_[sample.shard].file;
    if (!own || !holds_range(*own, sample) || checksums().knows(manifest_.grid.extents_of_shard(sample.shard))) return;
    const HostMemory buffer = make_extent_buffer();
    if (try_checksum(copy, sample.offset, sample.size_bytes, buffer) !=
        try_checksum(*own, sample.offset, sample.size_bytes, buffer)) {
      fail("{} holds other weights than the model's shard; {}", quote_path(path), kCopyAgain);
    }
  }

  ShardFolder folder_;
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
    notice(fmt::format(
        "the placement of {} is unfinished{}; run millrace place again, or the pack or setup that was stopped",
        quote_path(root), manifest.checksums.knows({0, manifest.grid.size()}) ? "" : ", and some reads are unchecked"));
  }
  return manifest;
}

Manifest describe_shards(const ShardFolder& folder, const ModelConfig& config, const Notice& notice) {
  Catalogue catalogue = read_catalogue(folder, config);
  ExtentGrid grid(catalogue);
  LoadedTable table = load_checksum_table(folder, catalogue, grid);
  bool is_checked = true;
  for (size_t shard = 0; is_checked && shard < catalogue.shards.size(); ++shard) {
    is_checked =
        unchecked_segments(grid, table.checksums, shard, folder.open(catalogue.shards[shard].file_name)).empty();
  }
  if (!is_checked) {
    const auto& known = table.checksums.extents;
    const bool knows_some = std::any_of(known.begin(), known.end(), [](auto sum) { return sum != kUnknownChecksum; });
    notice(fmt::format("{}{}reads are unchecked; run millrace index --model-root {} to check them",
                       table.fault.empty() ? "" : table.fault + ", so ", knows_some ? "some " : "",
                       quote_path(folder.root())));
  }
  return {std::move(catalogue), std::move(grid), std::move(table.checksums)};
}

}  // namespace

StoredModel open_stored_model(const fs::path& model_root, std::span<const fs::path> mirrors, const Notice& notice,
                              MatrixForm spine, const Cancellation& cancellation, const ByteProgress& progress,
                              const DownloadOptions& downloads) {
  // Held back, so that a model that fails to open gives its error alone.
  std::vector<std::string> lines;
  const Notice keep = [&](const std::string& line) { lines.push_back(line); };

  StoredModel model{read_config(model_root)};
  auto lock = std::make_unique<ReaderLock>(model_root);
  std::optional<Manifest> placement = read_placement(model_root, model.config, keep);
  const bool is_placed = placement.has_value();
  ShardFolder folder(model_root);
  Manifest manifest = placement ? std::move(*placement) : describe_shards(folder, model.config, keep);
  model.catalogue = manifest.catalogue;
  const auto map = std::make_shared<StoredMap>(std::move(folder), std::move(lock), std::move(manifest));
  if (is_placed) {
    map->open_placed_drives(keep);
  } else {
    map->open_shards();
  }
  for (const fs::path& mirror : mirrors) map->add_mirror(mirror, keep);
  model.map = map;
  if (map->check_every_weight_has_a_home(keep)) {
    model.map = model.downloads = std::make_shared<DownloadingMap>(model_root, model.catalogue, map, downloads);
    if (const size_t missing = model.downloads->missing_experts().size(); missing > 0) {
      keep(fmt::format("{} {}; each is fetched from {} when it is first needed", missing, kMissingExpertsWords,
                       model.downloads->fetcher().repository_name()));
    }
  }
  model.pack_folders = map->pack_folders();
  if (spine != MatrixForm::kShipped) model = with_packs(std::move(model), spine, keep, cancellation, progress);
  if (notice) std::for_each(lines.begin(), lines.end(), notice);
  return model;
}

}  // namespace millrace

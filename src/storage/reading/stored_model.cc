#include "storage/reading/stored_model.h"

#include <algorithm>
#include <map>

#include "base/disk_access.h"
#include "base/error.h"
#include "base/file.h"
#include "storage/formats/known_roots.h"
#include "storage/formats/locks.h"
#include "storage/formats/pack_file.h"
#include "storage/inventory/difference.h"
#include "storage/inventory/learned_checksums.h"
#include "storage/inventory/mirrors.h"
#include "storage/inventory/recovery.h"
#include "storage/reading/downloading_map.h"
#include "storage/reading/packed_model.h"
#include "storage/reading/read_scheduler.h"

namespace millrace {
namespace {

// The homes that an inventory and its mirrors give each extent. It gives none to what a partial installation lacks.
class StoredMap final : public WeightMap {
 public:
  // `lock` was taken before the inventory.
  StoredMap(std::unique_ptr<ReaderLock> lock, Inventory inventory, std::span<const Mirror> mirrors);

  // Makes reads of shards without checksums checked all the same. Returns null if there are no such shards.
  LearnedChecksums* learn_checksums(const Notice& notice, const ByteProgress& progress);

  const Inventory& inventory() const { return *inventory_; }
  const std::vector<PackFolder>& pack_folders() const { return pack_folders_; }

  const std::vector<DriveInfo>& drives() const override { return drives_; }
  std::vector<Extent> extents_of(const ShardRange& range) const override;
  void fail_read(const ShardRange& range, const ReadFailure& failure) const override;

  // Returns whether some experts are yet to be downloaded.
  bool check_every_weight_has_a_home() const;

 private:
  std::optional<size_t> first_without_home(IndexRange extents, DriveSet among) const;
  bool may_read_mirror(size_t extent, const ShardSegment& segment) const;
  Home on_drive(uint32_t drive, std::shared_ptr<const File> file);
  void add_pack_folder(const std::filesystem::path& parent, uint32_t drive, double bytes_per_second);
  void add_data_file(size_t drive, const File& file);
  void add_source(size_t shard, const File& file);
  void add_mirror(const Mirror& mirror);

  std::vector<std::unique_ptr<ReaderLock>> locks_;
  std::shared_ptr<const Inventory> inventory_;
  const Manifest& manifest_;
  std::shared_ptr<LearnedChecksums> learned_;
  std::shared_ptr<ReadWitness> hole_guard_;
  std::vector<DriveInfo> drives_;
  DriveSet shared_drives_ = 0;  // Of the placed ones. Their owner may have used their pages again.

  // These homes stand for whole files.
  std::vector<Home> data_files_;            // [placed drive]
  std::vector<Home> sources_;               // [shard]
  std::vector<std::vector<Home>> mirrors_;  // [shard]
  std::vector<PackFolder> pack_folders_;
  std::map<uint64_t, uint32_t> source_drives_;  // By device.
};

namespace fs = std::filesystem;

// For bytes that only a mirror has, where no digest is known.
class HoleGuard final : public ReadWitness {
 public:
  std::string see(size_t /*extent*/, std::span<const std::byte> bytes) override {
    return has_hole(bytes) ? "it gave zeros, as an unfinished download does" : "";
  }
};

bool holds_weight(const Home& copy, const ShardSegment& weight) {
  return copy.file && holds_range(*copy.file, weight.range);
}

StoredMap::StoredMap(std::unique_ptr<ReaderLock> lock, Inventory inventory, std::span<const Mirror> mirrors)
    : inventory_(std::make_shared<const Inventory>(std::move(inventory))),
      manifest_(inventory_->manifest),
      hole_guard_(std::make_shared<HoleGuard>()),
      data_files_(manifest_.drives.size()),
      sources_(manifest_.catalogue.shards.size()),
      mirrors_(manifest_.catalogue.shards.size()),
      pack_folders_{{inventory_->root / kPackFolderName}} {
  locks_.push_back(std::move(lock));
  for (size_t drive = 0; drive < data_files_.size(); ++drive) {
    const Inventory::Drive& found = inventory_->drives[drive];
    if (!found.found_at || !found.data || manifest_.drives[drive].is_empty()) continue;
    // Holds the other copy's reader lock too, so that its owner frees nothing while this run reads the drive.
    if (!found.found_at->other_root.empty()) locks_.push_back(std::make_unique<ReaderLock>(found.found_at->other_root));
    if (found.is_shared()) shared_drives_ |= only_drive(drive);
    add_data_file(drive, *found.data);
  }
  for (size_t shard = 0; shard < sources_.size(); ++shard) {
    const std::optional<File>& file = inventory_->sources[shard].file;
    if (file && first_without_home(manifest_.grid.extents_of_shard(shard), ~shared_drives_)) add_source(shard, *file);
  }
  for (const Mirror& mirror : mirrors) add_mirror(mirror);
}

LearnedChecksums* StoredMap::learn_checksums(const Notice& notice, const ByteProgress& progress) {
  if (!LearnedChecksums::is_needed(*inventory_)) return nullptr;
  // A read that is being checked may outlive this map.
  learned_.reset(new LearnedChecksums(*inventory_, notice, progress),
                 [inventory = inventory_](LearnedChecksums* learned) { delete learned; });
  return learned_.get();
}

// Bytes that cannot be checked are not used where the model has its own.
bool StoredMap::may_read_mirror(size_t extent, const ShardSegment& segment) const {
  return manifest_.checksums.extents[extent] != kUnknownChecksum ||
         !holds_weight(sources_[segment.range.shard], segment) || (learned_ && learned_->knows(extent));
}

std::vector<Extent> StoredMap::extents_of(const ShardRange& range) const {
  const IndexRange indices = manifest_.grid.extents_of(range);
  if (indices.size() == 0) return {};
  const ShardSegment& segment = manifest_.grid.segment_of(indices.first);
  const Home& source = sources_[range.shard];
  const bool is_in_source = holds_weight(source, segment);
  std::vector<Extent> extents;
  extents.reserve(indices.size());
  for (size_t index = indices.first; index < indices.end; ++index) {
    const ShardRange part = manifest_.grid.range_of(segment, index);
    Extent& extent =
        extents.emplace_back(Extent{.shard_offset = part.offset, .size_bytes = part.size_bytes, .number = index});
    if (const uint64_t checksum = manifest_.checksums.extents[index]; checksum != kUnknownChecksum) {
      extent.checksum = checksum;
    } else {
      extent.witness = is_in_source ? learned_ : hole_guard_;
    }
    const auto add_home = [&](const Home& file, uint64_t offset, uint32_t packed_bytes = 0) {
      extent.homes.push_back({file.drive, file.file, offset, packed_bytes});
    };
    const DriveSet homes = inventory_->readable_homes(index);
    for_each_drive(homes, [&](size_t drive) {
      add_home(data_files_[drive], home_offset(manifest_.drives[drive].pages[index], part), manifest_.packed[index]);
    });
    // The shards may share a placed drive or lie on a slow disk, so they are read only where no placed copy can be.
    if ((homes & ~shared_drives_) == 0 && is_in_source) add_home(source, part.offset);
    for (const Home& mirror : mirrors_[part.shard]) {
      if (holds_weight(mirror, segment) && may_read_mirror(index, segment)) add_home(mirror, part.offset);
    }
  }
  return extents;
}

void StoredMap::fail_read(const ShardRange& range, const ReadFailure& failure) const {
  if (std::string explained = learned_ ? learned_->explain(range.shard, failure.message) : ""; !explained.empty()) {
    throw UnreadableWeight(explained);
  }
  const fs::path table = inventory_->root / kChecksumTableName;
  if (inventory_->is_placed || !failure.has_wrong_bytes) throw UnreadableWeight(failure.message);
  if (is_absent(table)) {
    const std::optional<PublishedDigest> digest = published_digest(*inventory_, range.shard);
    throw UnreadableWeight(digest ? fmt::format("{}; {}", cause_of(failure.message), digest->remedy) : failure.message);
  }
  throw UnreadableWeight(
      fmt::format("{}, or if you put other weights there on purpose, delete {}", failure.message, quote_path(table)));
}

bool StoredMap::check_every_weight_has_a_home() const {
  const bool may_be_partial = inventory_->shards.may_be_partial();
  std::vector<bool> was_cut_off(inventory_->cut_off.empty() ? 0 : manifest_.grid.size());
  for (const auto& [extent, drive] : inventory_->cut_off) was_cut_off[extent] = true;
  bool lacks_experts = false;
  for (const ShardSegment& segment : manifest_.grid.segments()) {
    const size_t shard = segment.range.shard;
    const auto has_it = [&](const Home& copy) { return holds_weight(copy, segment); };
    if (segment.kind == ShardSegment::Kind::kFiller || has_it(sources_[shard]) ||
        std::ranges::any_of(mirrors_[shard], has_it)) {
      continue;
    }
    const std::optional<size_t> lost = first_without_home(segment.extents, ~DriveSet{0});
    if (!lost) continue;
    const bool had_a_home = manifest_.homes_of(*lost) != 0 || (!was_cut_off.empty() && was_cut_off[*lost]);
    if (had_a_home || !may_be_partial || segment.kind != ShardSegment::Kind::kExpert) inventory_->fail_lost(*lost);
    lacks_experts = true;
  }
  return lacks_experts;
}

std::optional<size_t> StoredMap::first_without_home(IndexRange extents, DriveSet among) const {
  for (size_t extent = extents.first; extent < extents.end; ++extent) {
    if ((inventory_->readable_homes(extent) & among) == 0) return extent;
  }
  return std::nullopt;
}

Home StoredMap::on_drive(uint32_t drive, std::shared_ptr<const File> file) {
  drives_[drive].bypasses_cache &= file->bypasses_cache();
  if (file->source() != nullptr) drives_[drive].kind = DriveKind::kLoose;
  return {drive, std::move(file)};
}

void StoredMap::add_pack_folder(const fs::path& parent, uint32_t drive, double bytes_per_second) {
  std::error_code ignored;
  const PackFolder folder{parent / kPackFolderName, drive, bytes_per_second};
  if (!fs::equivalent(parent, inventory_->root, ignored)) {
    pack_folders_.push_back(folder);
  } else if (!pack_folders_.front().drive) {
    pack_folders_.front() = folder;
  }
}

void StoredMap::add_data_file(size_t drive, const File& file) {
  const PlacedDrive& placed = manifest_.drives[drive];
  drives_.push_back({placed.path.native(), true, placed.bytes_per_second});
  data_files_[drive] = on_drive(static_cast<uint32_t>(drives_.size() - 1), {inventory_, &file});
  add_pack_folder(inventory_->folder_of(drive), data_files_[drive].drive, placed.bytes_per_second);
}

// A Hub cache's links can lead to several devices.
void StoredMap::add_source(size_t shard, const File& file) {
  const fs::path& root = inventory_->root;
  const uint64_t device = device_of(file.source() != nullptr ? root : file.path());
  const auto [entry, is_new] = source_drives_.emplace(device, drives_.size());
  if (is_new)
    drives_.push_back({(device == device_of(root) ? root : real_path(file.path()).parent_path()).native(), true});
  sources_[shard] = on_drive(entry->second, {inventory_, &file});
}

void StoredMap::add_mirror(const Mirror& mirror) {
  const auto drive = static_cast<uint32_t>(drives_.size());
  for (size_t shard = 0; shard < mirrors_.size(); ++shard) {
    if (!mirror.copies[shard]) continue;
    if (drives_.size() == drive)
      drives_.push_back({.name = mirror.folder.native(), .bypasses_cache = true, .is_mirror = true});
    mirrors_[shard].push_back(on_drive(drive, mirror.copies[shard]));
  }
  if (drives_.size() > drive) add_pack_folder(mirror.folder, drive, 0);
}

// A drive's spare is a better remedy than whatever the lost file's reader would name.
Inventory take_inventory_or_name_spares(const std::filesystem::path& root, const InventoryOptions& options) try {
  return take_inventory(root, options);
} catch (const Error&) {
  check_no_file_is_lost(root);
  throw;
}

void tell_of_inventory(const Inventory& inventory, const Notice& notice) {
  const std::filesystem::path& root = inventory.root;
  if (inventory.has_stale_placement) {
    notice(fmt::format("{} is stale and not used: the shards now hold other weights; {}",
                       quote_path(root / kManifestName), inventory.stale_remedy()));
  }
  if (!inventory.table_fault.empty()) {
    notice(fmt::format("{}, so it is not used; run {}", inventory.table_fault, command_for("index", root)));
  }
  if (inventory.is_placed && !inventory.manifest.settled) {
    notice(fmt::format(
        "the placement of {} is unfinished; run millrace place again, or the pack or setup that was stopped",
        quote_path(root)));
  }
  for (const std::string& line : inventory.damaged_shards) notice(line);
  for (const Inventory::Source& source : inventory.sources) {
    if (!source.fault.empty()) notice("not used: " + source.fault);
  }
  for (size_t drive = 0; drive < inventory.drives.size(); ++drive) {
    const std::string loss = inventory.describe_loss(drive);
    if (loss.empty()) continue;
    notice(fmt::format("{}, so its weights are read from their other homes; {}", loss,
                       inventory.drives[drive].is_present() ? "run millrace place again"
                                                            : "connect it, or run millrace place without it"));
  }
}

}  // namespace

StoredModel open_stored_model(const std::filesystem::path& model_root, const OpenOptions& options) {
  // Held back, so that a model that fails to open gives its error alone.
  std::vector<std::string> lines;
  const Notice keep = [&](const std::string& line) { lines.push_back(line); };
  const ByteProgress progress = [&](uint64_t done_bytes, uint64_t total_bytes) {
    options.cancellation->throw_if_requested();
    if (options.progress) options.progress(done_bytes, total_bytes);
  };

  auto lock = std::make_unique<ReaderLock>(model_root);
  Inventory inventory = take_inventory_or_name_spares(
      model_root, {.compares_shards = options.purpose != OpenFor::kLook, .progress = progress});
  tell_of_inventory(inventory, keep);
  // The folder may have been moved, and its drives must not pass for those of a deleted one.
  if (inventory.is_placed && options.purpose == OpenFor::kRun && !is_drive_folder(model_root)) note_root(model_root);
  std::vector<Mirror> mirrors;
  for (const std::filesystem::path& folder : options.mirrors) {
    mirrors.push_back(open_mirror(inventory, folder, keep, progress));
  }
  if (options.purpose == OpenFor::kAudit && LearnedChecksums::is_needed(inventory)) {
    LearnedChecksums(inventory, keep, progress).add_to(inventory.manifest.checksums);
  }
  const auto map = std::make_shared<StoredMap>(std::move(lock), std::move(inventory), mirrors);
  StoredModel model{map->inventory().config, map->inventory().manifest.catalogue, map, map->pack_folders()};
  model.inventory = {map, &map->inventory()};
  const bool lacks_experts = map->check_every_weight_has_a_home();
  if (LearnedChecksums* learned = options.purpose == OpenFor::kLook ? nullptr : map->learn_checksums(keep, progress)) {
    if (options.purpose == OpenFor::kRun) learned->start();
    if (options.purpose == OpenFor::kDerive) learned->compare_digests(progress);
  }
  if (lacks_experts) {
    model.map = model.downloads = std::make_shared<DownloadingMap>(model_root, model.catalogue, map, options.downloads);
    // An audit expects a partial installation to lack experts, so only a run says so.
    if (const size_t missing = model.downloads->missing_experts().size();
        missing > 0 && options.purpose != OpenFor::kAudit && !options.is_in_group) {
      keep(fmt::format("{} experts are not on disk; each is fetched from {} when it is first needed", missing,
                       model.downloads->fetcher().repository_name()));
    }
  }
  if (options.trunk_matrices != MatrixForm::kShipped) {
    model = with_packs(std::move(model), options.trunk_matrices, keep, *options.cancellation, options.progress);
  }
  if (options.notice) std::ranges::for_each(lines, options.notice);
  return model;
}

void check_is_readable(const StoredModel& model, const ShardRange& range, const Cancellation& cancellation) {
  const auto holds_it = [&](const ShardRange& weight) {
    return weight.shard == range.shard && weight.offset <= range.offset &&
           range.offset + range.size_bytes <= weight.offset + weight.size_bytes;
  };
  std::string name;
  for (const auto& [tensor_name, tensor] : model.catalogue.trunk) {
    if (holds_it(tensor.range)) name = tensor_name;
  }
  for (size_t layer = 0; layer < model.catalogue.experts.size(); ++layer) {
    const std::vector<ShardRange>& experts = model.catalogue.experts[layer];
    if (const auto found = std::ranges::find_if(experts, holds_it); found != experts.end())
      name = fmt::format("expert {} of layer {}", found - experts.begin(), layer);
  }
  if (name.empty()) return;
  ReadScheduler scheduler(*model.map, make_drives(*model.map), cancellation);
  scheduler.finish(scheduler.start(range, name, BufferPool(ReadScheduler::buffer_bytes_for(range.size_bytes))));
}

}  // namespace millrace

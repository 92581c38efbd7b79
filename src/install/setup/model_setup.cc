#include "install/setup/model_setup.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/checksum.h"
#include "base/error.h"
#include "install/placement/drive_choice.h"
#include "install/setup/file_targets.h"
#include "storage/checkpoint/releases.h"
#include "storage/checkpoint/shard_folder.h"
#include "storage/formats/locks.h"
#include "storage/formats/manifest.h"
#include "storage/inventory/difference.h"
#include "storage/inventory/recovery.h"

namespace millrace {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostHeaderTries = 3;

bool passes_digest(const OriginFile& file, std::string_view content) {
  Digester digester(remote_file(file));
  digester.update(bytes_of(content));
  return digester.matches();
}

std::string config_text(const fs::path& root, const OriginFile& file, Repository& repository,
                        const SetupContext& context, RemoteLayout& layout) {
  if (file.size_bytes > kMaxModelConfigBytes) {
    fail("the Hub's config.json is larger than the limit of {}; check --repo", format_bytes(kMaxModelConfigBytes));
  }
  std::string text;
  const ByteSink keep = [&](std::span<const std::byte> bytes) {
    text.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  if (const fs::path path = metadata_folder(root) / file.name; !is_absent(path)) {
    const File local = open_model_file(path);
    replay_file(local, 0, std::min(local.size_bytes(), kMaxModelConfigBytes), keep);
    if (passes_digest(file, text)) return text;
    if (file.state == OriginFile::State::kFound && nlohmann::json::accept(text)) {
      fail("{} differs from the Hub's, so this may be another model; choose another --model-root", quote_path(path));
    }
  }
  for (size_t tries = 0; tries < kMostHeaderTries; ++tries) {
    text.clear();
    context.background.for_each(1, [&](size_t, const Cancellation& cancellation) {
      repository.read(remote_file(file), 0, file.size_bytes, keep, cancellation);
    });
    if (passes_digest(file, text)) return layout.fetched[file.name] = text;
  }
  fail("'config.json' failed the Hub's checksum {} times; check HF_ENDPOINT and any proxy", kMostHeaderTries);
}

bool has_sound_header(const ShardFolder& folder, const OriginFile& shard) try {
  return folder.has(shard.name) && SafetensorsFile(folder.open(shard.name)).file().size_bytes() == shard.size_bytes;
} catch (const Error&) {
  return false;
}

void fetch_headers(const std::vector<const OriginFile*>& shards, Repository& repository, const SetupContext& context,
                   RemoteLayout& layout) {
  std::vector<std::string> headers(shards.size());
  std::atomic<uint64_t> done_count = 0;
  std::atomic<uint64_t> done_bytes = 0;
  const ByteProgress progress = context.progress("fetching the shards' headers");
  context.background.for_each(
      shards.size(),
      [&](size_t index, const Cancellation& cancellation) {
        headers[index] = fetch_header(repository, remote_file(*shards[index]), cancellation);
        ++done_count;
        done_bytes += headers[index].size();
      },
      [&] {
        const uint64_t bytes = done_bytes;
        if (progress) progress(bytes, bytes * shards.size() / std::max<uint64_t>(done_count, 1));
      });
  for (size_t index = 0; index < shards.size(); ++index)
    layout.fetched[shards[index]->name] = std::move(headers[index]);
}

Catalogue placed_catalogue(const fs::path& root, const Origin& origin) {
  Catalogue catalogue = read_manifest(root / kManifestName).catalogue;
  for (const Shard& shard : catalogue.shards) {
    const OriginFile* file = origin.find(shard.file_name);
    if (file == nullptr || file->size_bytes != shard.size_bytes) {
      fail("{} is a placement of other shards than {} has; choose another --model-root", quote_path(root),
           quote(origin.repository));
    }
  }
  return catalogue;
}

}  // namespace

RemoteLayout read_remote_layout(const fs::path& root, const Origin& origin, Repository& repository,
                                const SetupContext& context) {
  RemoteLayout layout;
  const OriginFile* config_file = origin.find("config.json");
  if (config_file == nullptr) fail("{} lists no config.json; delete it", quote_path(root / kOriginName));
  const ModelConfig& config = layout.config = parse_config(config_text(root, *config_file, repository, context, layout),
                                                           fmt::format("config.json of {}", quote(origin.repository)));
  if (!is_absent(root / kManifestName)) {
    layout.catalogue = placed_catalogue(root, origin);
    return layout;
  }

  const ShardFolder folder(root);
  std::vector<std::string> names;
  std::vector<const OriginFile*> unknown;
  for (const OriginFile& file : origin.files) {
    if (!is_shard_name(file.name)) continue;
    names.push_back(file.name);
    if (!has_sound_header(folder, file)) unknown.push_back(&file);
  }
  const auto open = [&](const std::string& name) {
    const auto header = layout.fetched.find(name);
    return header == layout.fetched.end() ? folder.open(name)
                                          : header_alone(remote_file(*origin.find(name)), header->second);
  };
  const ShardFiles files = find_shard_files(origin.repository, names);
  // No digest covers a header alone, so one that makes no sense gets another try.
  for (size_t tries = 1;; ++tries) {
    fetch_headers(unknown, repository, context, layout);
    try {
      layout.catalogue = read_catalogue(origin.repository, files, config, open);
      return layout;
    } catch (const Error&) {
      if (unknown.empty() || tries == kMostHeaderTries) throw;
    }
  }
}

namespace {

// By its checksums, or where they are not known, by having no zeros that a power cut may have left.
bool seems_sound(const File& shard, const ShardRange& part, const Manifest& manifest) {
  const HostMemory buffer = make_extent_buffer();
  const uint64_t end = part.offset + part.size_bytes;
  for (uint64_t offset = part.offset; offset < end;) {
    const size_t extent = manifest.grid.extents_of({part.shard, offset, 1}).first;
    const ShardRange range = manifest.grid.range_of(extent);
    const uint64_t size_bytes = std::min(range.size_bytes, end - range.offset);
    const std::span<const std::byte> bytes = read_extent(shard, range.offset, size_bytes, buffer);
    const uint64_t known = size_bytes == range.size_bytes ? manifest.checksums.extents[extent] : kUnknownChecksum;
    if (known != kUnknownChecksum ? checksum_of(bytes) != known : has_hole(bytes)) return false;
    offset = range.offset + size_bytes;
  }
  return true;
}

}  // namespace

ModelSetup::ModelSetup(PlaceRequest placing, const RepositoryChoice& choice, const SetupContext& context)
    : FolderSetup(placing.model_root, choice, context),
      placing_(std::move(placing)),
      layout_(read_remote_layout(folder_, origin_, repository_, context_)),
      grid_(layout_.catalogue),
      kept_(folder_, layout_.catalogue, origin_, std::nullopt, context.disk) {
  for (OriginFile& file : origin_.files) {
    // The config that was there is missing or is not JSON, so the Hub's may replace it.
    if (file.name == "config.json" && layout_.fetched.contains(file.name)) file.state = OriginFile::State::kStarted;
  }
  placing_.notice = context.notice;
  placing_.progress = context.progress;
  if (is_deltafin_root(folder_)) inventory_ = read_deltafin_inventory(folder_);
  if (!placing_.drives.empty()) checked_paths(placing_);
  if (is_absent(folder_ / kManifestName)) {
    checksums_ = load_checksum_table(folder_, catalogue(), grid_).checksums;
    return;
  }
  placement_ = std::make_unique<OpenPlacement>(placing_, layout_.config, context.disk);
  if (placing_.drives.empty()) placing_.drives = drives_as_placed(placement_->files, placing_.replaced_drives);
}

std::optional<uint32_t> ModelSetup::shard_named(const std::string& name) const {
  const std::vector<Shard>& shards = catalogue().shards;
  const auto found =
      std::find_if(shards.begin(), shards.end(), [&](const Shard& shard) { return shard.file_name == name; });
  return found == shards.end() ? std::nullopt : std::optional<uint32_t>(found - shards.begin());
}

// A shard holds its trunk tensors before its experts, so a streamed installation is the shards' beginnings, and the
// vision shards.
uint64_t ModelSetup::wanted_end(uint32_t shard) const {
  const Shard& listed = catalogue().shards[shard];
  const IndexRange extents = grid_.extents_of_shard(shard);
  if (mode_ == SetupMode::kFull || extents.size() == 0) return listed.size_bytes;
  const auto header = layout_.fetched.find(listed.file_name);
  uint64_t end = header == layout_.fetched.end() ? 0 : header->second.size();
  for (size_t extent = extents.first; extent < extents.end;) {
    const ShardSegment& segment = grid_.segment_of(extent);
    if (segment.kind == ShardSegment::Kind::kTrunk || extent == extents.first)
      end = segment.range.offset + segment.range.size_bytes;
    extent = segment.extents.end;
  }
  return end;
}

Transfer ModelSetup::make_transfer(const OriginFile& file) {
  const std::optional<uint32_t> shard = shard_named(file.name);
  const auto listed = inventory_.find(file.name);
  const bool has_weights = shard && grid_.extents_of_shard(*shard).size() > 0;
  const bool is_placed = has_weights && placement_;
  const uint64_t end = shard ? wanted_end(*shard) : file.size_bytes;

  Transfer transfer{.file = remote_file(file), .may_overwrite = file.state != OriginFile::State::kFound};
  if (is_placed) {
    transfer.target = std::make_unique<PlacedTarget>(*placement_, *shard, transfer.may_overwrite);
    transfer.was_placed =
        placement_->files.manifest.checksums.extents[grid_.extents_of_shard(*shard).first] != kUnknownChecksum;
  } else if (listed != inventory_.end() && is_absent(folder_ / file.name)) {
    transfer.target = std::make_unique<DeltafinTarget>(listed->second, context_.disk);
    // Deltafin installs the release, so only that one's digests show that its files are damaged.
    transfer.may_overwrite = origin_.repository == release_of(ModelFamily::kK3).weights.name;
  } else {
    transfer = file_transfer(file, is_shard_name(file.name) ? folder_ : metadata_folder(folder_));
  }
  if (listed != inventory_.end()) {
    if (listed->second.size_bytes != file.size_bytes) {
      fail("the Deltafin inventory in {} lists another {} than the Hub; check --repo and --revision",
           quote_path(folder_), quote(file.name));
    }
    transfer.remade_header = listed->second.header;
  }
  if (has_weights && !is_placed && file.state != OriginFile::State::kVerified && inventory_.empty() &&
      is_absent(folder_ / file.name) && is_absent(download_path(folder_ / file.name))) {
    const IndexRange extents = grid_.extents_of_shard(*shard);
    transfer.recorded_checksums.assign(&checksums_.extents[extents.first],
                                       &checksums_.extents[extents.first] + extents.size());
  }
  transfer.grid = has_weights ? &grid_ : nullptr;
  transfer.shard = shard.value_or(0);
  // What is there whole is verified whole, in either mode.
  transfer.end = file.size_bytes;
  if (end < file.size_bytes && transfer.sizes().write_bytes > 0) transfer.end = end;
  add_local_bytes(transfer, is_placed);
  return transfer;
}

void ModelSetup::add_local_bytes(Transfer& transfer, bool is_placed) {
  if (const auto fetched = layout_.fetched.find(transfer.file.path); fetched != layout_.fetched.end()) {
    transfer.local_bytes.push_back(local_bytes_in_memory(fetched->second));
  }
  if (transfer.grid == nullptr) return;
  if (is_placed && placement_->files.sources[transfer.shard].file) {
    const ShardFolder& shards = placement_->files.shards;
    const auto file = std::make_shared<const File>(shards.open(transfer.file.path));
    const auto loose = shards.loose(transfer.file.path);
    transfer.local_bytes.push_back(
        local_bytes_in_file(file, 0, loose ? loose->head().size() : transfer.file.size_bytes));
    for (size_t index = 0; loose && index < loose->pieces().size(); ++index) {
      LocalBytes local = local_bytes_in_file(file, loose->pieces()[index].offset, loose->pieces()[index].end());
      // A shard's beginning has no digest, so its bytes are taken only if nothing speaks against them.
      if (!transfer.is_whole() && inventory_.empty()) {
        local.replay = [this, file, shard = transfer.shard, replay = local.replay](uint64_t offset, uint64_t end,
                                                                                   const ByteSink& sink) {
          return seems_sound(*file, {shard, offset, end - offset}, placement_->files.manifest) &&
                 replay(offset, end, sink);
        };
      }
      transfer.local_bytes.push_back(std::move(local));
    }
  }
  for (const ExpertId id : kept_.list()) {
    const ShardRange range = catalogue().experts[id.layer][id.expert];
    if (range.shard != transfer.shard) continue;
    const auto replay = [this, id, range](uint64_t offset, uint64_t end, const ByteSink& sink) {
      std::vector<std::byte> bytes(range.size_bytes);
      if (!kept_.read(id, bytes)) return false;
      sink(std::span(bytes).subspan(offset - range.offset, end - offset));
      return true;
    };
    transfer.local_bytes.push_back({range.offset, range.offset + range.size_bytes, replay, true});
  }
}

bool ModelSetup::must_be_scanned(const Transfer& transfer) const {
  if (FolderSetup::must_be_scanned(transfer)) return true;
  if (transfer.grid == nullptr) return false;
  if (placement_) return transfer.target->is_unfinished();
  const size_t last = grid_.extents_of({transfer.shard, transfer.end - 1, 1}).first;
  return !checksums_.knows({grid_.extents_of_shard(transfer.shard).first, last + 1});
}

void ModelSetup::record(const Transfer& transfer, const Scan& scan) {
  if (transfer.grid != nullptr && !placement_) {
    checksums_.headers[transfer.shard] = scan.header_checksum();
    std::copy(scan.extent_checksums().begin(), scan.extent_checksums().end(),
              checksums_.extents.data() + grid_.extents_of_shard(transfer.shard).first);
    context_.disk.replace(folder_ / kChecksumTableName, encode_checksum_table(catalogue(), grid_, checksums_));
  }
  FolderSetup::record(transfer, scan);
  if (transfer.grid != nullptr) drop_local_bytes(transfer.shard, transfer.end);
}

// A running model may still read them. The next set-up then drops them.
void ModelSetup::drop_local_bytes(uint32_t shard, uint64_t end) {
  if (has_readers(folder_)) return;
  for (const ExpertId id : kept_.list()) {
    const ShardRange& range = catalogue().experts[id.layer][id.expert];
    if (range.shard == shard && range.offset < end) kept_.remove(id);
  }
  const fs::path beginning = download_path(folder_ / catalogue().shards[shard].file_name);
  std::error_code error;
  if (placement_ && fs::file_size(beginning, error) <= end && !error) context_.disk.remove(beginning);
}

// A placement starts from the config and the shards' headers.
void ModelSetup::begin_placement() {
  std::vector<Transfer> transfers;
  for (Transfer& transfer : open_transfers()) {
    if (is_shard_name(transfer.file.path)) {
      const auto header = layout_.fetched.find(transfer.file.path);
      if (header == layout_.fetched.end()) continue;
      transfer.end = header->second.size();
      transfer.grid = nullptr;
    }
    transfers.push_back(std::move(transfer));
  }
  run(std::move(transfers));
  placement_ = std::make_unique<OpenPlacement>(placing_, layout_.config, context_.disk);
}

// Fetching what a drive's file has lost drops those pages from the manifest. If the Hub then turns out to have other
// weights, only the old manifest could still read a backup of that file, so it is kept until that is settled.
void ModelSetup::keep_manifest_while_in_doubt() {
  const auto is_found = [](const OriginFile& file) {
    return is_shard_name(file.name) && file.state == OriginFile::State::kFound;
  };
  const auto is_only_copy = [&](const auto& lost) { return !placement_->files.has_copy(lost.first); };
  if (std::ranges::none_of(placement_->files.cut_off, is_only_copy) || std::ranges::none_of(origin_.files, is_found) ||
      !is_absent(folder_ / kKeptManifestName))
    return;
  const PlacementFiles& files = placement_->files;
  for (size_t drive = 0; drive < files.drives.size(); ++drive) {
    const Inventory::Drive& found = files.drives[drive];
    if (found.lost_bytes > 0 && !found.is_shared())
      short_files_[files.folder_of(drive) / kDataName] = found.data ? found.data->size_bytes() : 0;
  }
  copy_small_file(folder_ / kManifestName, folder_ / kKeptManifestName, context_.disk);
}

void ModelSetup::put_kept_manifest_back() {
  if (!placement_ || is_absent(folder_ / kKeptManifestName)) return;
  Manifest kept = read_manifest(folder_ / kKeptManifestName);
  kept.generation = placement_->files.manifest.generation + 1;
  placement_.reset();
  remove_reservations(folder_, context_.disk);
  context_.disk.replace(folder_ / kManifestName, encode_manifest(kept));
  for (const auto& [path, size_bytes] : short_files_) {
    if (!is_absent(path) && fs::file_size(path) > size_bytes)
      context_.disk.resize(context_.disk.open_for_writing(path), size_bytes);
  }
  context_.disk.remove(folder_ / kKeptManifestName);
  PlacementFiles(folder_, {.compares_shards = false, .config = &layout_.config}, context_.disk, {}).refresh_records();
}

void ModelSetup::download() {
  std::vector<uint64_t> ends(catalogue().shards.size());
  for (uint32_t shard = 0; shard < ends.size(); ++shard) ends[shard] = wanted_end(shard);
  {
    const File lock = lock_for_writing(folder_);
    if (!drives().empty()) {
      // Another command may have changed the placement before the lock was taken.
      if (placement_)
        placement_ = std::make_unique<OpenPlacement>(placing_, layout_.config, context_.disk);
      else
        begin_placement();
      keep_manifest_while_in_doubt();
      if (!open_transfers().empty()) placement_->prepare(placing_, ends);
    }
    try {
      FolderSetup::download();
    } catch (const OtherWeights&) {
      put_kept_manifest_back();
      throw;
    }
    for (uint32_t shard = 0; shard < ends.size(); ++shard) {
      if (grid_.extents_of_shard(shard).size() > 0) drop_local_bytes(shard, ends[shard]);
    }
    if (mode_ == SetupMode::kFull) kept_.remove_folder_if_empty();
    // Only experts of a streamed installation are still lost now, and runs fetch those.
    if (placement_ && placement_->files.has_lost_extents()) {
      if (placement_->spaces.empty()) placement_->prepare(placing_, ends);
      placement_->files.forget_what_is_lost(origin_);
      placement_->files.commit();
    }
    placement_.reset();
    if (!is_absent(folder_ / kKeptManifestName)) context_.disk.remove(folder_ / kKeptManifestName);
  }
  if (!drives().empty()) place_model(placing_, context_.disk);
}

}  // namespace millrace

#include "install/model_setup.h"

#include <algorithm>

#include "base/error.h"
#include "install/deltafin_target.h"
#include "storage/placement/drive_choice.h"
#include "storage/placement/locks.h"

namespace millrace {

namespace fs = std::filesystem;

ModelSetup::ModelSetup(PlaceRequest placing, const RepositoryChoice& choice, const SetupContext& context)
    : FolderSetup(placing.model_root, choice, context),
      placing_(std::move(placing)),
      layout_(read_remote_layout(folder_, origin_, repository_, context_)),
      grid_(layout_.catalogue),
      kept_(folder_, layout_.catalogue, origin_, std::nullopt, context.disk) {
  placing_.notice = context.notice;
  placing_.progress = context.progress;
  if (is_deltafin_root(folder_)) inventory_ = read_deltafin_inventory(folder_);
  if (!placing_.drives.empty()) checked_paths(placing_);
  if (is_absent(folder_ / kManifestName)) {
    checksums_ = load_checksum_table(folder_, catalogue(), grid_).checksums;
    return;
  }
  intake_ = std::make_unique<Intake>(placing_, context.disk);
  if (!placing_.drives.empty()) return;
  for (const PlacedDrive& drive : intake_->files.manifest.drives) {
    if (drive.bytes_per_second > 0) placing_.drives.push_back({drive.path});
  }
}

std::optional<uint32_t> ModelSetup::shard_named(const std::string& name) const {
  const std::vector<Shard>& shards = catalogue().shards;
  const auto found =
      std::find_if(shards.begin(), shards.end(), [&](const Shard& shard) { return shard.file_name == name; });
  return found == shards.end() ? std::nullopt : std::optional<uint32_t>(found - shards.begin());
}

// A shard holds its trunk tensors before its experts, so a streamed installation is the shards' beginnings.
uint64_t ModelSetup::wanted_end(uint32_t shard) const {
  const Shard& listed = catalogue().shards[shard];
  if (mode_ == SetupMode::kFull) return listed.size_bytes;
  const auto header = layout_.fetched.find(listed.file_name);
  uint64_t end = header == layout_.fetched.end() ? 0 : header->second.size();
  const IndexRange extents = grid_.extents_of_shard(shard);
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
  const bool is_placed = has_weights && intake_;
  const uint64_t end = shard ? wanted_end(*shard) : file.size_bytes;

  Transfer transfer{.file = remote_file(file), .may_overwrite = file.state != OriginFile::State::kFound};
  if (is_placed) {
    transfer.target = std::make_unique<PlacedTarget>(*intake_, *shard, end);
  } else if (listed != inventory_.end() && is_absent(folder_ / file.name)) {
    transfer.target = std::make_unique<DeltafinTarget>(listed->second, context_.disk);
    // Deltafin installs the release, so only that one's digests show that its files are damaged.
    transfer.may_overwrite = origin_.repository == kReleaseRepository;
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
  transfer.grid = has_weights ? &grid_ : nullptr;
  transfer.shard = shard.value_or(0);
  // What is there whole is verified whole, in either mode.
  transfer.end = file.size_bytes;
  if (end < file.size_bytes && transfer.sizes().write_bytes > 0) transfer.end = end;
  add_spares(transfer, is_placed);
  return transfer;
}

void ModelSetup::add_spares(Transfer& transfer, bool is_placed) {
  if (const auto fetched = layout_.fetched.find(transfer.file.path); fetched != layout_.fetched.end()) {
    transfer.spares.push_back(spare_in_memory(fetched->second));
  }
  if (transfer.grid == nullptr) return;
  if (is_placed && intake_->files.sources[transfer.shard].file) {
    const ShardFolder& shards = intake_->files.shards;
    const auto file = std::make_shared<const File>(shards.open(transfer.file.path));
    const auto loose = shards.loose(transfer.file.path);
    transfer.spares.push_back(spare_in_file(file, 0, loose ? loose->head().size() : transfer.file.size_bytes));
    for (size_t index = 0; loose && index < loose->pieces().size(); ++index) {
      transfer.spares.push_back(spare_in_file(file, loose->pieces()[index].offset, loose->pieces()[index].end()));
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
    transfer.spares.push_back({range.offset, range.offset + range.size_bytes, replay, true});
  }
}

bool ModelSetup::must_be_scanned(const Transfer& transfer) const {
  if (FolderSetup::must_be_scanned(transfer)) return true;
  if (transfer.grid == nullptr) return false;
  if (intake_) return transfer.target->is_unfinished();
  const size_t last = grid_.extents_of({transfer.shard, transfer.end - 1, 1}).first;
  return !checksums_.knows({grid_.extents_of_shard(transfer.shard).first, last + 1});
}

void ModelSetup::record(const Transfer& transfer, const Scan& scan) {
  if (transfer.grid != nullptr && !intake_) {
    checksums_.headers[transfer.shard] = scan.header_checksum();
    std::copy(scan.extent_checksums().begin(), scan.extent_checksums().end(),
              checksums_.extents.data() + grid_.extents_of_shard(transfer.shard).first);
    context_.disk.replace(folder_ / kChecksumTableName, encode_checksum_table(catalogue(), grid_, checksums_));
  }
  FolderSetup::record(transfer, scan);
  if (transfer.grid != nullptr) drop_spares(transfer.shard, transfer.end);
}

// A running model may still read them. The next set-up then drops them.
void ModelSetup::drop_spares(uint32_t shard, uint64_t end) {
  if (has_readers(folder_)) return;
  for (const ExpertId id : kept_.list()) {
    const ShardRange& range = catalogue().experts[id.layer][id.expert];
    if (range.shard == shard && range.offset < end) kept_.remove(id);
  }
  const fs::path beginning = download_path(folder_ / catalogue().shards[shard].file_name);
  std::error_code error;
  if (intake_ && fs::file_size(beginning, error) <= end && !error) context_.disk.remove(beginning);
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
  intake_ = std::make_unique<Intake>(placing_, context_.disk);
}

void ModelSetup::download() {
  std::vector<uint64_t> ends(catalogue().shards.size());
  for (uint32_t shard = 0; shard < ends.size(); ++shard) ends[shard] = wanted_end(shard);
  {
    const File lock = lock_for_writing(folder_);
    if (!drives().empty()) {
      // Another command may have changed the placement before the lock was taken.
      if (intake_)
        intake_ = std::make_unique<Intake>(placing_, context_.disk);
      else
        begin_placement();
      if (!open_transfers().empty()) intake_->prepare(placing_, ends);
    }
    FolderSetup::download();
    for (uint32_t shard = 0; shard < ends.size(); ++shard) {
      if (grid_.extents_of_shard(shard).size() > 0) drop_spares(shard, ends[shard]);
    }
    if (mode_ == SetupMode::kFull) kept_.remove_folder_if_empty();
    intake_.reset();
  }
  if (!drives().empty()) place_model(placing_, context_.disk);
}

}  // namespace millrace

#include "storage/reading/packed_model.h"

#include <algorithm>

#include "storage/checkpoint/model_folder.h"
#include "storage/formats/drive_folder.h"
#include "storage/reading/pack_search.h"

namespace millrace {
namespace {

class PackedMap final : public WeightMap {
 public:
  PackedMap(const StoredModel& shipped, std::string remedy)
      : shipped_(shipped.map),
        first_pack_(shipped.catalogue.shards.size()),
        folders_(shipped.pack_folders),
        remedy_(std::move(remedy)),
        drives_(shipped.map->drives()) {}

  const std::vector<DriveInfo>& drives() const override { return drives_; }

  std::vector<Extent> extents_of(const ShardRange& range) const override {
    if (range.shard < first_pack_) return shipped_->extents_of(range);
    const auto& [pack, places] = packs_.at(range.shard - first_pack_);
    auto place = std::partition_point(places.begin(), places.end(), [&](const BlockPlace& each) {
      return each.pack_offset + each.size_bytes <= range.offset;
    });
    std::vector<Extent> extents;
    for (; place != places.end() && place->pack_offset < range.offset + range.size_bytes; ++place) {
      const PackIndex::Block& block = pack.index.blocks[static_cast<size_t>(place - places.begin())];
      Extent& extent = extents.emplace_back(Extent{place->pack_offset, place->size_bytes, block.checksum});
      for (const Pack::Copy& copy : pack.parts[block.part])
        extent.homes.push_back({*folders_[copy.folder].drive, copy.file, place->part_offset});
    }
    return extents;
  }

  std::vector<std::string> take_notices() const override { return shipped_->take_notices(); }

  void fail_read(const ShardRange& range, const std::string& failure) const override {
    if (range.shard < first_pack_) shipped_->fail_read(range, failure);
    throw DamagedPack(fmt::format("a pack is damaged: {}; {}", cause_of(failure), remedy_));
  }

  void add(Pack pack, Catalogue& catalogue) {
    for (const auto& copies : pack.parts) {
      for (const Pack::Copy& copy : copies)
        drives_[drive_of(copy.folder)].bypasses_cache &= copy.file->bypasses_cache();
    }
    const auto shard = static_cast<uint32_t>(catalogue.shards.size());
    uint64_t offset = 0;
    for (const PackIndex::Entry& entry : pack.index.entries) {
      if (entry.size_bytes == 0) continue;
      TrunkTensor& tensor = catalogue.trunk.at(entry.name);
      tensor.range = {shard, offset, entry.size_bytes};
      tensor.form = pack.index.form;
      offset += round_up(entry.size_bytes, kPageBytes);
    }
    catalogue.shards.push_back({(kPackFolderName / pack.path().filename()).native(), offset});
    std::vector<BlockPlace> places = block_places(pack.index);
    packs_.emplace_back(std::move(pack), std::move(places));
  }

 private:
  // The model's own folder may lie on one of its drives, or on another.
  uint32_t drive_of(size_t folder) {
    std::optional<uint32_t>& drive = folders_[folder].drive;
    if (drive) return *drive;
    const uint64_t device = device_of(folders_[folder].path);
    drive = 0;
    const auto has_folder = [&](const DriveInfo& info) {
      return info.kind <= DriveKind::kLoose && device_of(info.name) == device;
    };
    while (*drive < drives_.size() && !has_folder(drives_[*drive])) ++*drive;
    if (*drive == drives_.size()) drives_.push_back({folders_[folder].path.native(), true});
    return *drive;
  }

  std::shared_ptr<const WeightMap> shipped_;
  size_t first_pack_;  // As a shard.
  std::vector<PackFolder> folders_;
  std::string remedy_;
  std::vector<DriveInfo> drives_;
  std::vector<std::pair<Pack, std::vector<BlockPlace>>> packs_;
};

// Returns whether some pack is sound although its shard has been touched, as by copying.
bool drop_stale_packs(std::vector<PackFinding>& findings, Originals& originals, const ByteProgress& progress) {
  const auto is_doubtful = [](const PackFinding& finding) { return finding.pack && finding.pack->must_be_compared; };
  uint64_t total_bytes = 0;
  for (const PackFinding& finding : findings) {
    if (!is_doubtful(finding)) continue;
    for (const PackIndex::Entry& entry : finding.pack->index.entries) total_bytes += 2 * entry.rows * entry.columns;
  }
  uint64_t done_bytes = 0;
  for (PackFinding& finding : findings) {
    if (!is_doubtful(finding)) continue;
    finding.fault = compare_with_originals(*finding.pack, originals, [&](uint64_t bytes) {
      if (progress) progress(done_bytes += bytes, total_bytes);
    });
    if (!finding.fault.empty()) finding.pack.reset();
  }
  return std::any_of(findings.begin(), findings.end(), is_doubtful);
}

}  // namespace

StoredModel with_packs(StoredModel shipped, MatrixForm form, const Notice& notice, const Cancellation& cancellation,
                       const ByteProgress& progress) {
  const std::string remedy = fmt::format("run millrace {} --model-root {}", command_that_makes(form),
                                         quote_path(shipped.pack_folders.front().path.parent_path()));
  Originals originals(shipped, cancellation, notice);
  std::vector<PackFinding> findings;
  for (const PackSlot& slot : pack_slots(shipped.config, form))
    findings.push_back(find_pack(slot, shipped.pack_folders, originals));
  const bool was_touched = drop_stale_packs(findings, originals, progress);

  std::vector<std::string> faults;
  StoredModel model = shipped;
  const auto map = std::make_shared<PackedMap>(shipped, remedy);
  for (PackFinding& finding : findings) {
    if (!finding.fault.empty()) faults.push_back(finding.fault);
    if (finding.pack) map->add(std::move(*finding.pack), model.catalogue);
  }
  const size_t used = model.catalogue.shards.size() - shipped.catalogue.shards.size();
  if (used < findings.size()) {
    const std::string cause = !faults.empty() ? summarize_faults(faults)
                              : used > 0      ? fmt::format("only {} of {} packs are made", used, findings.size())
                                              : "";
    if (form == MatrixForm::kInt8) fail("there is no int8 trunk{}{}; {}", cause.empty() ? "" : ": ", cause, remedy);
    if (!cause.empty()) notice(fmt::format("{}, so the shipped BF16 is used instead; {}", cause, remedy));
  } else if (was_touched) {
    notice(fmt::format("the shards' times have changed, so each start reads them to check the packs; {}", remedy));
  }
  if (used > 0) model.map = map;
  return model;
}

MatrixForm trunk_form(const Catalogue& catalogue) {
  MatrixForm form = MatrixForm::kShipped;
  for (const auto& [name, tensor] : catalogue.trunk) form = std::max(form, tensor.form);
  return form;
}

std::string_view describe_trunk(const Catalogue& catalogue) {
  const MatrixForm form = trunk_form(catalogue);
  return form == MatrixForm::kShipped ? "trunk" : form == MatrixForm::kPacked ? "packed trunk" : "inexact int8 trunk";
}

std::string_view name_of(MatrixForm form) {
  return form == MatrixForm::kShipped ? "bf16" : form == MatrixForm::kPacked ? "packed" : "int8";
}

}  // namespace millrace

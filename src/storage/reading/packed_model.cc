#include "storage/reading/packed_model.h"

#include <algorithm>
#include <array>

#include "base/checksum.h"
#include "base/platform.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/extents.h"
#include "storage/formats/manifest.h"

namespace millrace {
namespace {

uint64_t checksum_of_words(std::span<const uint64_t> words) { return checksum_of(std::as_bytes(words)); }

}  // namespace

struct Originals::Reader {
  Reader(const WeightMap& map, const Cancellation& cancellation, const Notice& notice)
      : scheduler(map, make_drives(map), cancellation, {.notice = notice}), ranges(scheduler) {}

  ReadScheduler scheduler;
  RangeReader ranges;
};

Originals::Originals(const StoredModel& model, const Cancellation& cancellation, Notice notice)
    : model_(model), cancellation_(cancellation), notice_(std::move(notice)) {}

Originals::~Originals() = default;

uint64_t Originals::read(const std::string& name, const std::function<void(std::span<const std::byte>)>& sink) {
  if (!reader_) reader_ = std::make_unique<Reader>(*model_.map, cancellation_, notice_);
  const NamedRange matrix{model_.catalogue.trunk.at(name).range, name};
  const std::vector<Extent> extents = model_.map->extents_of(matrix.range);
  std::vector<uint64_t> checksums;
  reader_->ranges.read({&matrix, 1}, [&](size_t, uint64_t, std::span<const std::byte> bytes) {
    cancellation_.throw_if_requested();
    for (auto rest = bytes; !rest.empty();) {
      const Extent& extent = extents.at(checksums.size());
      require(extent.size_bytes <= rest.size(), "a range is read in whole extents");
      checksums.push_back(extent.checksum ? *extent.checksum : checksum_of(rest.first(extent.size_bytes)));
      rest = rest.subspan(extent.size_bytes);
    }
    sink(bytes);
  });
  return checksum_of_words(checksums);
}

uint64_t Originals::stamp_of(const std::string& name) const {
  const ShardRange& range = model_.catalogue.trunk.at(name).range;
  const Shard& shard = model_.catalogue.shards[range.shard];
  FilePlace place{model_.pack_folders.front().path.parent_path() / shard.file_name, range.offset};
  const std::vector<Extent> extents = model_.map->extents_of(range);
  if (const Home& home = extents.at(0).homes.front(); home.file && home.file->source() != nullptr) {
    place = home.file->source()->place_of(range.offset).value_or(place);
  }
  struct stat status {};
  if (::stat(place.path.c_str(), &status) != 0) return 0;
  // Some archives and images give every file the same time.
  const std::optional<uint64_t> first_bytes =
      try_checksum(File::open(place.path), place.offset, std::min<uint64_t>(range.size_bytes, kPageBytes),
                   HostMemory(2 * kPageBytes));
  const timespec changed = platform::modified_time(status);
  const uint64_t nanoseconds = static_cast<uint64_t>(changed.tv_sec) * 1'000'000'000 + changed.tv_nsec;
  return checksum_of_words(std::array{shard.size_bytes, nanoseconds, first_bytes.value_or(0)});
}

Originals::Likeness Originals::compare(const PackIndex::Entry& entry) const {
  const std::vector<Extent> extents = model_.map->extents_of(model_.catalogue.trunk.at(entry.name).range);
  std::vector<uint64_t> checksums;
  for (const Extent& extent : extents) {
    if (extent.checksum) checksums.push_back(*extent.checksum);
  }
  if (checksums.size() == extents.size()) {
    if (checksum_of_words(checksums) != entry.original_digest) return Likeness::kOther;
    // A table beside the shards may be older than they are, but a placement's drives change only with its manifest.
    const auto is_placed = [](const PackFolder& folder) { return folder.bytes_per_second > 0; };
    if (std::any_of(model_.pack_folders.begin(), model_.pack_folders.end(), is_placed)) return Likeness::kSame;
  }
  const uint64_t stamp = stamp_of(entry.name);
  return stamp != 0 && stamp == entry.original_stamp ? Likeness::kSame : Likeness::kMustBeRead;
}

namespace {

bool fits(const PackIndex& index, const PackSlot& slot) {
  const auto is_same = [](const PackIndex::Entry& entry, const TensorSpec& matrix) {
    return entry.name == matrix.name && entry.rows == matrix.shape[0] && entry.columns == matrix.shape[1];
  };
  return index.form == slot.form &&
         std::equal(index.entries.begin(), index.entries.end(), slot.matrices.begin(), slot.matrices.end(), is_same);
}

std::string stale_fault(const std::filesystem::path& path, const std::string& name) {
  return fmt::format("{} is stale: tensor {} has changed", quote_path(path), quote(name));
}

// A drive that was away can bring back a part of an older pack, so there may be several.
std::vector<Pack> gather_parts(const PackSlot& slot, std::span<const PackFolder> folders, std::string& fault) {
  std::vector<Pack> packs;
  for (size_t folder = 0; folder < folders.size(); ++folder) {
    const std::filesystem::path path = folders[folder].path / slot.file_name;
    try {
      if (is_absent(path)) continue;
      PackPart part = read_pack_part(path);
      const auto file = std::make_shared<File>(File::open_uncached(path));
      auto pack = std::find_if(packs.begin(), packs.end(), [&](const Pack& each) { return each.index == part.index; });
      if (pack == packs.end()) pack = packs.insert(pack, {std::move(part.index)});
      pack->parts.resize(pack->index.parts);
      pack->parts[part.number].push_back({folder, file});
    } catch (const Error& error) {
      if (fault.empty()) fault = cause_of(error.what());
    }
  }
  return packs;
}

std::string fault_of(Pack& pack, const PackSlot& slot, const Originals& originals) {
  const auto is_missing = [](const auto& copies) { return copies.empty(); };
  const std::filesystem::path& path =
      std::find_if_not(pack.parts.begin(), pack.parts.end(), is_missing)->front().file->path();
  if (!fits(pack.index, slot)) return fmt::format("{} is stale: it holds other matrices", quote_path(path));
  if (const auto missing = std::count_if(pack.parts.begin(), pack.parts.end(), is_missing); missing > 0)
    return fmt::format("{} lacks {} of its {} parts", quote_path(path), missing, pack.parts.size());
  for (const PackIndex::Entry& entry : pack.index.entries) {
    const Originals::Likeness likeness = originals.compare(entry);
    if (likeness == Originals::Likeness::kOther) return stale_fault(path, entry.name);
    pack.must_be_compared |= likeness == Originals::Likeness::kMustBeRead;
  }
  return {};
}

}  // namespace

PackFinding find_pack(const PackSlot& slot, std::span<const PackFolder> folders, const Originals& originals) {
  PackFinding finding;
  for (Pack& pack : gather_parts(slot, folders, finding.fault)) {
    std::string fault = fault_of(pack, slot, originals);
    if (fault.empty()) return {std::move(pack)};
    if (finding.fault.empty()) finding.fault = std::move(fault);
  }
  return finding;
}

std::string compare_with_originals(const Pack& pack, Originals& originals,
                                   const std::function<void(uint64_t)>& on_bytes) {
  for (const PackIndex::Entry& entry : pack.index.entries) {
    const uint64_t digest = originals.read(entry.name, [&](auto bytes) { on_bytes(bytes.size()); });
    if (digest != entry.original_digest) return stale_fault(pack.path(), entry.name);
  }
  return {};
}

std::string summarize_faults(std::span<const std::string> faults) {
  return faults.front() + (faults.size() > 1 ? fmt::format(" (and {} more packs have faults)", faults.size() - 1) : "");
}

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

  void fail_read(const ShardRange& range, const ReadFailure& failure) const override {
    if (range.shard < first_pack_) shipped_->fail_read(range, failure);
    throw DamagedPack(fmt::format("a pack is damaged: {}; {}", cause_of(failure.message), remedy_));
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

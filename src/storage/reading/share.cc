#include "storage/reading/share.h"

#include "base/record.h"
#include "storage/checkpoint/model_folder.h"
#include "storage/formats/known_roots.h"

namespace millrace {
namespace {

constexpr RecordFormat kShareFormat = {"MILLSHAR", 1, "delete its folder, and run millrace setup under mpirun"};
constexpr std::string_view kShareRecordName = "checkpoint";

bool has_installation(const std::filesystem::path& root) { return !is_absent(metadata_folder(root) / "config.json"); }

class SharedExpert final : public ByteSource {
 public:
  SharedExpert(std::shared_ptr<const KeptExperts> kept, ExpertId id, const ShardRange& range)
      : kept_(std::move(kept)), id_(id), range_(range) {}

  uint64_t size_bytes() const override { return range_.offset + range_.size_bytes; }
  bool holds(uint64_t offset, uint64_t size_bytes) const override {
    return offset == range_.offset && size_bytes == range_.size_bytes;
  }
  void read(uint64_t /*offset*/, std::span<std::byte> destination) const override {
    if (!kept_->read(id_, destination)) fail("it is missing or damaged");
  }

 private:
  std::shared_ptr<const KeptExperts> kept_;
  ExpertId id_;
  ShardRange range_;
};

// Each layer counts as a shard of experts alone.
class ShareMap final : public WeightMap {
 public:
  ShareMap(const std::filesystem::path& folder, std::shared_ptr<const KeptExperts> kept)
      : kept_(std::move(kept)), drives_{{folder.native(), true, 0, DriveKind::kLoose}} {}

  static ShardRange range_of(ExpertId id, uint64_t size_bytes) {
    return {id.layer, id.expert * round_up(size_bytes, kPageBytes), size_bytes};
  }

  const std::vector<DriveInfo>& drives() const override { return drives_; }

  std::vector<Extent> extents_of(const ShardRange& range) const override {
    Extent extent{range.offset, range.size_bytes};
    if (const ExpertId id = id_of(range); kept_->has(id)) {
      const auto source = std::make_shared<SharedExpert>(kept_, id, range);
      extent.homes.push_back({0, std::make_shared<const File>(File::over(kept_->path_of(id), source)), range.offset});
    }
    return {extent};
  }

  void fail_read(const ShardRange& range, const ReadFailure& /*failure*/) const override {
    throw UnreadableWeight(fmt::format("{} is missing or damaged; under mpirun, run millrace doctor --repair",
                                       quote_path(kept_->path_of(id_of(range)))));
  }

 private:
  static ExpertId id_of(const ShardRange& range) {
    return {range.shard, static_cast<uint32_t>(range.offset / round_up(range.size_bytes, kPageBytes))};
  }

  std::shared_ptr<const KeptExperts> kept_;
  std::vector<DriveInfo> drives_;
};

}  // namespace

std::optional<Share> Share::open(const std::filesystem::path& model_root) {
  const std::filesystem::path folder = model_root / kShareName;
  if (is_absent(folder / kShareRecordName) || has_installation(model_root)) return std::nullopt;
  RecordReader record(folder / kShareRecordName, kShareFormat);
  Share share{record.take<uint64_t>(), {parse_config(record.take_text(), quote_path(folder / kShareRecordName))}};
  const ModelConfig& config = share.model.config;
  Catalogue& catalogue = share.model.catalogue;
  catalogue.shards.resize(config.layers());
  catalogue.experts.resize(config.layers());
  for (ExpertId id{static_cast<uint32_t>(config.dense_layers)}; id.layer < config.layers(); ++id.layer) {
    for (id.expert = 0; id.expert < config.moe.experts; ++id.expert)
      catalogue.experts[id.layer].push_back(ShareMap::range_of(id, expert_layout(config.moe).size_bytes));
  }
  share.experts = std::make_shared<KeptExperts>(folder, catalogue, Origin(), UINT64_MAX);
  share.model.map = std::make_shared<ShareMap>(folder, share.experts);
  return share;
}

Share Share::open_or_create(const std::filesystem::path& model_root, std::string_view config_text, uint64_t mark) {
  note_root(model_root);
  const std::filesystem::path folder = model_root / kShareName;
  if (is_absent(folder / kShareRecordName) && is_absent(folder / kKeptExpertsName) && !has_installation(model_root)) {
    RecordWriter record(kShareFormat);
    record.put<uint64_t>(mark);
    record.put_text(config_text);
    system_disk().create_folder(folder);
    system_disk().replace(folder / kShareRecordName, std::move(record).seal());
  }
  std::optional<Share> share = open(model_root);
  if (!share || share->mark != mark) {
    fail(
        "{} has weights that are damaged or of another checkpoint; run millrace doctor, or choose another --model-root",
        quote_path(model_root));
  }
  return std::move(*share);
}

}  // namespace millrace

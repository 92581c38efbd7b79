#include "storage/stored_model.h"

#include <algorithm>

#include "base/host_memory.h"

namespace millrace {
namespace {

class ShardsInPlace final : public WeightMap {
 public:
  ShardsInPlace(const std::filesystem::path& model_root, const Catalogue& catalogue)
      : drives_{{model_root.native(), true}} {
    for (const Shard& shard : catalogue.shards) {
      shards_.push_back(std::make_shared<File>(File::open_uncached(model_root / shard.file_name)));
      drives_[0].bypasses_cache &= shards_.back()->bypasses_cache();
    }
  }

  const std::vector<DriveInfo>& drives() const override { return drives_; }

  std::vector<Extent> extents_of(const ShardRange& range) const override {
    std::vector<Extent> extents;
    const uint64_t end = range.offset + range.size_bytes;
    for (uint64_t offset = range.offset; offset < end; offset += extents.back().size_bytes) {
      const uint64_t size_bytes = std::min(end, round_down(offset, kPageBytes) + kMaxExtentBytes) - offset;
      extents.push_back({offset, size_bytes, std::nullopt, {{0, shards_.at(range.shard), offset}}});
    }
    return extents;
  }

 private:
  std::vector<DriveInfo> drives_;
  std::vector<std::shared_ptr<const File>> shards_;
};

}  // namespace

StoredModel open_stored_model(const std::filesystem::path& model_root,
                              std::span<const std::filesystem::path> /*mirrors*/, const Notice& /*notice*/) {
  StoredModel model{read_config(model_root)};
  model.catalogue = read_catalogue(model_root, model.config);
  model.map = std::make_shared<ShardsInPlace>(model_root, model.catalogue);
  return model;
}

}  // namespace millrace

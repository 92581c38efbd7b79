#include "storage/reading/downloading_map.h"

#include <algorithm>

#include "base/checksum.h"

namespace millrace {

DownloadingMap::DownloadingMap(const std::filesystem::path& model_root, const Catalogue& catalogue,
                               std::shared_ptr<const WeightMap> local, const DownloadOptions& options)
    : local_(std::move(local)),
      fetcher_(std::make_shared<ExpertFetcher>(
          model_root, catalogue, origin_or_release(model_root), options.disk_cache_bytes,
          [this](const ShardRange& range, auto bytes) { return fits_known_checksums(range, bytes); })),
      drives_(local_->drives()) {
  drives_.push_back({(model_root / kKeptExpertsName).native(), true, 0, DriveKind::kDownloads});
  drives_.push_back({fetcher_->repository_name() + " on the Hub", true, 0, DriveKind::kHub});
  for (ExpertId id; id.layer < catalogue.experts.size(); ++id.layer) {
    for (id.expert = 0; id.expert < catalogue.experts[id.layer].size(); ++id.expert) {
      const ShardRange& range = catalogue.experts[id.layer][id.expert];
      const std::vector<Extent> extents = local_->extents_of(range);
      if (std::any_of(extents.begin(), extents.end(), [](const Extent& extent) { return extent.homes.empty(); })) {
        homeless_[{range.shard, range.offset}] = id;
      }
    }
  }
}

std::vector<Extent> DownloadingMap::extents_of(const ShardRange& range) const {
  const auto found = homeless_.find({range.shard, range.offset});
  if (found == homeless_.end()) return local_->extents_of(range);
  const auto drive = static_cast<uint32_t>(drives_.size() - (fetcher_->kept().has(found->second) ? 2 : 1));
  return {{range.offset, range.size_bytes, std::nullopt, {{drive, fetcher_->file_of(found->second), range.offset}}}};
}

void DownloadingMap::fail_read(const ShardRange& range, const std::string& failure) const {
  if (!homeless_.contains({range.shard, range.offset})) local_->fail_read(range, failure);
  throw Error(failure);
}

std::vector<ExpertId> DownloadingMap::missing_experts() const {
  std::vector<ExpertId> missing;
  for (const auto& [place, id] : homeless_) {
    if (!fetcher_->kept().has(id)) missing.push_back(id);
  }
  std::sort(missing.begin(), missing.end());
  return missing;
}

// They are known for an expert that was on disk once.
bool DownloadingMap::fits_known_checksums(const ShardRange& range, std::span<const std::byte> bytes) const {
  const std::vector<Extent> extents = local_->extents_of(range);
  return std::all_of(extents.begin(), extents.end(), [&](const Extent& extent) {
    return !extent.checksum ||
           *extent.checksum == checksum_of(bytes.subspan(extent.shard_offset - range.offset, extent.size_bytes));
  });
}

}  // namespace millrace

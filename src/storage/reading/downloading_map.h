#pragma once

#include "storage/reading/expert_fetcher.h"
#include "storage/reading/stored_model.h"

namespace millrace {

// Adds two drives to a map that gives some experts no home: the experts kept on disk, and the Hub. Each such expert is
// one extent, and so one request.
class DownloadingMap final : public WeightMap {
 public:
  DownloadingMap(const std::filesystem::path& model_root, const Catalogue& catalogue,
                 std::shared_ptr<const WeightMap> local, const DownloadOptions& options);
  ~DownloadingMap() override { fetcher_->stop(); }

  const std::vector<DriveInfo>& drives() const override { return drives_; }
  std::vector<Extent> extents_of(const ShardRange& range) const override;
  void fail_read(const ShardRange& range, const std::string& failure) const override;
  std::vector<std::string> take_notices() const override { return fetcher_->take_notices(); }

  ExpertFetcher& fetcher() const { return *fetcher_; }
  // Those that are neither installed nor kept.
  std::vector<ExpertId> missing_experts() const;

 private:
  bool fits_known_checksums(const ShardRange& range, std::span<const std::byte> bytes) const;

  std::shared_ptr<const WeightMap> local_;
  std::shared_ptr<ExpertFetcher> fetcher_;
  std::vector<DriveInfo> drives_;
  std::map<std::pair<uint32_t, uint64_t>, ExpertId> homeless_;  // By shard and offset.
};

}  // namespace millrace

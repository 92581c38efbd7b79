// A streamed installation's experts, which are fetched from the Hub when they are first needed.
#pragma once

#include <condition_variable>
#include <functional>

#include "base/file.h"
#include "storage/hub/repository.h"
#include "storage/reading/kept_experts.h"
#include "storage/reading/stored_model.h"

namespace millrace {

ByteSink sink_into(std::span<std::byte> destination);

// As set-up recorded it. A Deltafin installation has no record, and is of the release.
Origin origin_or_release(const std::filesystem::path& model_root);

// Gets the experts that an installation lacks: from those kept on disk, or else from the Hub. Thread-safe.
class ExpertFetcher : public std::enable_shared_from_this<ExpertFetcher> {
 public:
  // Whether an expert's bytes agree with all that is known of them.
  using Check = std::function<bool(const ShardRange& range, std::span<const std::byte> bytes)>;

  // It touches neither the network nor the disk's content until it is asked for an expert.
  ExpertFetcher(const std::filesystem::path& model_root, const Catalogue& catalogue, const Origin& origin,
                std::optional<uint64_t> disk_cache_bytes, Check check);

  KeptExperts& kept() { return kept_; }
  const std::string& repository_name() const { return repository_name_; }

  // The expert alone, at the offset that it has in its shard.
  std::shared_ptr<const File> file_of(ExpertId id);
  void read(ExpertId id, std::span<std::byte> destination);
  // From the Hub, without keeping it.
  void download(ExpertId id, std::span<std::byte> destination, const Cancellation& cancellation);

  std::vector<std::string> take_notices();
  // Ends the reads under way and waits for them. Later ones fail, and `check` is not called again.
  void stop();

 private:
  void keep(ExpertId id, std::span<const std::byte> bytes);
  void tell(std::string line);

  std::vector<Shard> shards_;
  std::vector<std::vector<ShardRange>> experts_;
  std::string repository_name_;
  Check check_;
  KeptExperts kept_;
  Repository repository_;
  Cancellation stopping_;

  std::mutex mutex_;
  std::condition_variable download_ended_;
  size_t downloads_ = 0;
  std::vector<std::string> notices_;
  bool told_of_failed_write_ = false;
  // While the Hub is known to be out of reach, a layer's other experts fail at once.
  std::string outage_;
  double outage_end_seconds_ = 0;
};

// Adds two drives to a map that gives some experts no home: the experts kept on disk, and the Hub. Each such expert is
// one extent, and so one request.
class DownloadingMap final : public WeightMap {
 public:
  DownloadingMap(const std::filesystem::path& model_root, const Catalogue& catalogue,
                 std::shared_ptr<const WeightMap> local, const DownloadOptions& options);
  ~DownloadingMap() override { fetcher_->stop(); }

  const std::vector<DriveInfo>& drives() const override { return drives_; }
  std::vector<Extent> extents_of(const ShardRange& range) const override;
  void fail_read(const ShardRange& range, const ReadFailure& failure) const override;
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

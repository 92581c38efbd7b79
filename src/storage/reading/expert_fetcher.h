#pragma once

#include <condition_variable>
#include <functional>

#include "base/file.h"
#include "storage/hub/repository.h"
#include "storage/reading/kept_experts.h"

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

}  // namespace millrace

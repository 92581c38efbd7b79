#include "storage/reading/downloading_map.h"

#include <algorithm>
#include <utility>

#include "base/checksum.h"
#include "base/error.h"
#include "base/stopwatch.h"
#include "storage/checkpoint/releases.h"

namespace millrace {
namespace {

// Fewer than set-up makes, since someone is waiting for a token.
constexpr size_t kRetries = 3;
constexpr size_t kTriesForRightBytes = 3;
constexpr double kOutageSeconds = 5;
constexpr size_t kMaxWaitingNotices = 16;

class RemoteExpert final : public ByteSource {
 public:
  RemoteExpert(std::shared_ptr<ExpertFetcher> fetcher, ExpertId id, const ShardRange& range)
      : fetcher_(std::move(fetcher)), id_(id), range_(range) {}

  uint64_t size_bytes() const override { return range_.offset + range_.size_bytes; }
  bool holds(uint64_t offset, uint64_t size_bytes) const override {
    return offset == range_.offset && size_bytes == range_.size_bytes;
  }
  void read(uint64_t offset, std::span<std::byte> destination) const override {
    require(holds(offset, destination.size()), "a fetched expert is read whole");
    fetcher_->read(id_, destination);
  }

 private:
  std::shared_ptr<ExpertFetcher> fetcher_;
  ExpertId id_;
  ShardRange range_;
};

}  // namespace

ByteSink sink_into(std::span<std::byte> destination) {
  return [next = destination.data()](std::span<const std::byte> bytes) mutable {
    next = std::copy(bytes.begin(), bytes.end(), next);
  };
}

Origin origin_or_release(const std::filesystem::path& model_root) {
  const PinnedRepository pinned = release_of(family_in(model_root).value_or(ModelFamily::kK3)).weights;
  return read_origin(model_root).value_or(Origin{std::string(pinned.name), std::string(pinned.commit)});
}

ExpertFetcher::ExpertFetcher(const std::filesystem::path& model_root, const Catalogue& catalogue, const Origin& origin,
                             std::optional<uint64_t> disk_cache_bytes, Check check)
    : shards_(catalogue.shards),
      experts_(catalogue.experts),
      repository_name_(origin.repository),
      check_(std::move(check)),
      kept_(model_root, catalogue, origin, disk_cache_bytes ? disk_cache_bytes : origin.disk_cache_bytes),
      repository_(origin.repository, origin.commit, {[this](const std::string& line) { tell(line); }, kRetries}) {}

std::shared_ptr<const File> ExpertFetcher::file_of(ExpertId id) {
  const ShardRange& range = experts_[id.layer][id.expert];
  return std::make_shared<const File>(
      File::over(shards_[range.shard].file_name, std::make_shared<RemoteExpert>(shared_from_this(), id, range)));
}

void ExpertFetcher::read(ExpertId id, std::span<std::byte> destination) {
  if (kept_.read(id, destination)) return kept_.mark_used(id);
  std::unique_lock lock(mutex_);
  std::string failure = now_seconds() < outage_end_seconds_ ? outage_ : "";
  bool is_outage = false;
  if (failure.empty()) {
    ++downloads_;
    lock.unlock();
    try {
      download(id, destination, stopping_);
      keep(id, destination);
    } catch (const std::exception& error) {
      failure = error.what();
      is_outage = dynamic_cast<const HubUnreachable*>(&error) != nullptr;
    }
    lock.lock();
    --downloads_;
    download_ended_.notify_all();
  }
  if (is_outage) {
    outage_ = failure;
    outage_end_seconds_ = now_seconds() + kOutageSeconds;
  }
  if (!failure.empty()) fail("expert {} of layer {} is not on disk, and {}", id.expert, id.layer, failure);
}

void ExpertFetcher::download(ExpertId id, std::span<std::byte> destination, const Cancellation& cancellation) {
  const ShardRange& range = experts_[id.layer][id.expert];
  const Shard& shard = shards_[range.shard];
  for (size_t tries = 0; tries < kTriesForRightBytes; ++tries) {
    cancellation.throw_if_requested();
    repository_.read({shard.file_name, shard.size_bytes}, range.offset, range.size_bytes, sink_into(destination),
                     cancellation);
    if (check_(range, destination)) return;
  }
  fail("the Hub's bytes for it fail the recorded checksum; check HF_ENDPOINT and any proxy");
}

void ExpertFetcher::keep(ExpertId id, std::span<const std::byte> bytes) try {
  kept_.keep(id, bytes);
} catch (const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(told_of_failed_write_, true)) {
    notices_.push_back(fmt::format("fetched experts are used but not kept: {}", error.what()));
  }
}

void ExpertFetcher::tell(std::string line) {
  const std::lock_guard lock(mutex_);
  if (notices_.size() < kMaxWaitingNotices) notices_.push_back(std::move(line));
}

std::vector<std::string> ExpertFetcher::take_notices() {
  const std::lock_guard lock(mutex_);
  return std::exchange(notices_, {});
}

void ExpertFetcher::stop() {
  stopping_.request();
  std::unique_lock lock(mutex_);
  download_ended_.wait(lock, [this] { return downloads_ == 0; });
}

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

void DownloadingMap::fail_read(const ShardRange& range, const ReadFailure& failure) const {
  if (!homeless_.contains({range.shard, range.offset})) local_->fail_read(range, failure);
  throw Error(failure.message);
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

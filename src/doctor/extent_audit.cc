#include "doctor/extent_audit.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "checkpoint/shard_folder.h"
#include "install/background.h"
#include "storage/downloads/expert_fetcher.h"
#include "storage/placement/locks.h"
#include "storage/scale_codec.h"

namespace millrace {
namespace {

constexpr size_t kRefillWorkers = 8;
constexpr size_t kTriesForRightBytes = 3;

bool is_sound(const Extent& extent, const Home& home, const HostMemory& buffer) {
  return home.file &&
         try_checksum(*home.file, home.offset, extent.size_bytes, buffer, home.packed_bytes) == extent.checksum;
}

class Refiller {
 public:
  Refiller(const std::filesystem::path& root, const StoredModel& model, const Notice& notice)
      : model_(model), origin_(origin_or_release(root)), repository_(origin_.repository, origin_.commit, {notice}) {
    const ShardFolder folder(root);
    for (const Shard& shard : model.catalogue.shards) {
      shards_.push_back(folder.has(shard.file_name) ? std::make_shared<File>(folder.open(shard.file_name)) : nullptr);
    }
  }

  void refill(const DamagedCopy& copy, const Cancellation& cancellation) {
    const HostMemory buffer = make_extent_buffer();
    const Extent& extent = copy.extent;
    std::span<std::byte> bytes = buffer.bytes().subspan(extent.shard_offset % kPageBytes, extent.size_bytes);
    const auto is_good = [&](const Home& home) { return is_sound(extent, home, buffer); };
    if (std::none_of(extent.homes.begin(), extent.homes.end(), is_good) &&
        !is_good({0, shards_[copy.weight.shard], extent.shard_offset})) {
      fetch(copy, bytes, cancellation);
    }
    const Home& home = extent.homes[copy.home];
    if (home.packed_bytes > 0) {
      const ScaleRun run =
          scales_within(expert_layout(model_.config.moe), extent.shard_offset - copy.weight.offset, extent.size_bytes);
      require(pack_scales(bytes, run) == home.packed_bytes, "the same bytes pack to the same size");
      bytes = bytes.first(home.packed_bytes);
    }
    const FilePlace place = copy.place();
    const File file = File::open_for_writing(place.path);
    file.write_at(place.offset, bytes);
    DiskAccess().sync(file);
    if (!is_good(home))
      fail("{} reads back wrong after a repair; check the drive and its cable", quote_path(place.path));
  }

 private:
  void fetch(const DamagedCopy& copy, std::span<std::byte> bytes, const Cancellation& cancellation) {
    const Shard& shard = model_.catalogue.shards[copy.weight.shard];
    for (size_t tries = 0; tries < kTriesForRightBytes; ++tries) {
      repository_.read({shard.file_name, shard.size_bytes}, copy.extent.shard_offset, bytes.size(), sink_into(bytes),
                       cancellation);
      if (checksum_of(bytes) == copy.extent.checksum) return;
    }
    fail("the Hub's {} does not have the bytes that were recorded; give a good copy of the shards with --mirror",
         quote(shard.file_name));
  }

  const StoredModel& model_;
  Origin origin_;
  Repository repository_;
  std::vector<std::shared_ptr<const File>> shards_;  // They are no homes of a placed model.
};

}  // namespace

FilePlace DamagedCopy::place() const {
  const Home& copy = extent.homes[home];
  const FilePlace plain{copy.file->path(), copy.offset};
  return copy.file->source() != nullptr ? copy.file->source()->place_of(copy.offset).value_or(plain) : plain;
}

ExtentAudit audit_ranges(const StoredModel& model, std::span<const ShardRange> ranges, const ByteProgress& progress) {
  ExtentAudit audit{.is_unchecked = std::vector<bool>(model.catalogue.shards.size())};
  std::mutex mutex;
  uint64_t total_bytes = 0;
  for (const ShardRange& range : ranges) total_bytes += range.size_bytes;
  BulkWorkers(total_bytes, progress).for_each({0, ranges.size()}, [&](size_t index, const HostMemory& buffer) {
    const ShardRange& range = ranges[index];
    for (const Extent& extent : model.map->extents_of(range)) {
      for (size_t home = 0; home < extent.homes.size(); ++home) {
        if (model.map->drives()[extent.homes[home].drive].kind > DriveKind::kLoose) continue;
        const bool is_damaged = extent.checksum && !is_sound(extent, extent.homes[home], buffer);
        const std::lock_guard lock(mutex);
        if (is_damaged) audit.damage.push_back({range, extent, home});
        if (extent.checksum)
          audit.checked_bytes += extent.size_bytes;
        else
          audit.is_unchecked[range.shard] = true;
      }
    }
    return range.size_bytes;
  });
  return audit;
}

void refill(const DoctorRequest& request, const StoredModel& model, std::span<const DamagedCopy> damage,
            const Cancellation& cancellation) {
  const File lock = lock_for_writing(request.model_root);
  Background background(kRefillWorkers, request.notice, cancellation);
  Refiller refiller(request.model_root, model, background.notice());
  uint64_t total_bytes = 0;
  for (const DamagedCopy& copy : damage) total_bytes += copy.extent.size_bytes;
  std::atomic<uint64_t> done_bytes = 0;
  const ByteProgress progress = request.progress("repairing");
  const auto refill_one = [&](size_t index, const Cancellation& stopping) {
    refiller.refill(damage[index], stopping);
    done_bytes += damage[index].extent.size_bytes;
  };
  background.for_each(damage.size(), refill_one, [&] {
    if (progress) progress(done_bytes, total_bytes);
  });
}

}  // namespace millrace

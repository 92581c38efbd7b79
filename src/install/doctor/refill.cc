#include "install/doctor/audit.h"

#include <map>
#include <mutex>
#include <set>

#include "base/checksum.h"
#include "base/error.h"
#include "install/setup/folder_setup.h"
#include "install/setup/transfer.h"
#include "storage/formats/locks.h"
#include "storage/formats/scale_codec.h"
#include "storage/inventory/difference.h"
#include "storage/inventory/inventory.h"
#include "storage/inventory/published.h"
#include "storage/reading/downloading_map.h"

namespace millrace {
namespace {

constexpr size_t kRefillWorkers = 8;
constexpr size_t kTriesForRightBytes = 3;
// What was fetched to judge a copy is kept for its repair, up to this much.
constexpr uint64_t kMostKeptBytes = 256 * kMiB;

class Refiller {
 public:
  Refiller(const StoredModel& model, DiskAccess& disk, const Notice& notice)
      : model_(model),
        inventory_(*model.inventory),
        disk_(disk),
        origin_(origin_or_release(inventory_.root)),
        repository_(origin_.repository, origin_.commit, {notice}) {}

  // Notes how the copy differs, unless it lies in a placement's own data file.
  void examine(const DamagedCopy& copy, const Cancellation& cancellation) {
    const Extent& extent = copy.extent;
    const Home& home = extent.homes[copy.home];
    if (!is_in_shard(copy)) return;
    const HostMemory buffer = make_extent_buffer();
    if (!try_checksum(*home.file, home.offset, extent.size_bytes, buffer)) return;
    const HostMemory other_buffer = make_extent_buffer();
    const Difference difference =
        find_difference(extent.shard_offset, bytes_in(buffer, extent), right_bytes(copy, other_buffer, cancellation));
    const std::lock_guard lock(mutex_);
    differences_[{home.drive, copy.weight.shard}][extent.number] = difference;
  }

  std::vector<std::string> leave_out_other_weights(std::vector<DamagedCopy>& damage, const Notice& notice) const {
    std::vector<std::string> lines;
    for (const auto& entry : differences_) {
      const auto& place = entry.first;
      const DriveInfo& drive = model_.map->drives()[place.first];
      const Change change = judge_differences(entry.second, inventory_.manifest.grid, expert_layout(model_.config.moe));
      if (change < Change::kUnclear) continue;
      // A mirror is the user's own folder, so in an unclear case it is left alone.
      if (change == Change::kUnclear && !drive.is_mirror && !has_its_published_digest(place.second)) {
        keep_copies(place, damage, notice);
        continue;
      }
      const size_t left_out = std::erase_if(damage, [&](const DamagedCopy& copy) {
        return copy.extent.homes[copy.home].drive == place.first &&
               (drive.is_mirror || copy.weight.shard == place.second);
      });
      if (left_out == 0) continue;
      lines.push_back(
          drive.is_mirror
              ? fmt::format("the mirror {} holds other weights than the model, so it is left as it is; give another "
                            "--mirror, or copy the model's shards there yourself",
                            quote(drive.name))
              : fmt::format("{} holds other weights than were recorded, so it is left as it is; move it out of that "
                            "folder and run this again, or run the new weights from a folder of their own",
                            quote_path(inventory_.shard_path(place.second))));
    }
    return lines;
  }

  void refill(const DamagedCopy& copy, const Cancellation& cancellation) {
    const HostMemory buffer = make_extent_buffer();
    const Extent& extent = copy.extent;
    std::span<std::byte> bytes = right_bytes(copy, buffer, cancellation);
    const Home& home = extent.homes[copy.home];
    if (home.packed_bytes > 0) {
      const ScaleRun run =
          scales_within(expert_layout(model_.config.moe), extent.shard_offset - copy.weight.offset, extent.size_bytes);
      require(pack_scales(bytes, run) == home.packed_bytes, "the same bytes pack to the same size");
      bytes = bytes.first(home.packed_bytes);
    }
    const FilePlace place = copy.place();
    const File file = disk_.open_for_writing(place.path);
    disk_.write(file, place.offset, bytes);
    disk_.sync(file);
    if (!is_sound(extent, home, buffer)) {
      fail("{} reads back wrong after a repair; check the drive and its cable", quote_path(place.path));
    }
  }

 private:
  static std::span<std::byte> bytes_in(const HostMemory& buffer, const Extent& extent) {
    return buffer.bytes().subspan(extent.shard_offset % kPageBytes, extent.size_bytes);
  }

  // If a shard matches the Hub's digest, it is our checksums that are out of date.
  bool has_its_published_digest(size_t shard) const {
    const std::optional<File>& file = inventory_.sources[shard].file;
    const std::optional<PublishedDigest> digest = published_digest(inventory_, shard);
    return digest && file && file->source() == nullptr &&
           !digest->prove(*file, inventory_.manifest.grid, shard, [](size_t, std::span<const std::byte>) {}).empty();
  }

  // Keeps the present bytes of a shard that is about to be repaired, in case the user changed them on purpose.
  void keep_copies(std::pair<uint32_t, uint32_t> place, std::span<const DamagedCopy> damage,
                   const Notice& notice) const {
    std::set<std::filesystem::path> paths;
    for (const DamagedCopy& copy : damage) {
      if (std::pair(copy.extent.homes[copy.home].drive, copy.weight.shard) == place) paths.insert(copy.place().path);
    }
    for (const std::filesystem::path& path : paths) {
      const File file = File::open(path);
      const std::filesystem::path kept = replaced_path(path);
      PendingFile pending(disk_, kept);
      uint64_t offset = 0;
      replay_file(file, 0, file.size_bytes(), [&](std::span<const std::byte> bytes) {
        pending.write(std::exchange(offset, offset + bytes.size()), bytes);
      });
      pending.sync();
      pending.publish();
      notice(fmt::format("{} may hold changes of yours, so it is kept as {}", quote_path(path), quote_path(kept)));
    }
  }

  bool is_in_shard(const DamagedCopy& copy) const {
    const File* file = copy.extent.homes[copy.home].file.get();
    return std::ranges::none_of(inventory_.drives,
                                [&](const Inventory::Drive& drive) { return drive.data && &*drive.data == file; });
  }

  std::span<std::byte> right_bytes(const DamagedCopy& copy, const HostMemory& buffer,
                                   const Cancellation& cancellation) {
    const Extent& extent = copy.extent;
    const std::span<std::byte> bytes = bytes_in(buffer, extent);
    if (std::ranges::any_of(extent.homes, [&](const Home& home) { return is_sound(extent, home, buffer); }))
      return bytes;
    // A placed model is not read from its shards, but they can still supply good bytes.
    const std::optional<File>& shard = inventory_.sources[copy.weight.shard].file;
    if (shard && try_checksum(*shard, extent.shard_offset, extent.size_bytes, buffer) == extent.checksum) return bytes;
    std::unique_lock lock(mutex_);
    if (const auto kept = fetched_.find(extent.number); kept != fetched_.end()) {
      std::ranges::copy(kept->second, bytes.begin());
      return bytes;
    }
    lock.unlock();
    fetch(copy, bytes, cancellation);
    lock.lock();
    if ((fetched_bytes_ += bytes.size()) <= kMostKeptBytes) fetched_[extent.number].assign(bytes.begin(), bytes.end());
    return bytes;
  }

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
  const Inventory& inventory_;
  DiskAccess& disk_;
  Origin origin_;
  Repository repository_;

  std::mutex mutex_;
  std::map<std::pair<uint32_t, uint32_t>, std::map<size_t, Difference>> differences_;  // By drive and shard.
  std::map<size_t, std::vector<std::byte>> fetched_;
  uint64_t fetched_bytes_ = 0;
};

}  // namespace

std::vector<std::string> refill(const DoctorRequest& request, const StoredModel& model,
                                std::vector<DamagedCopy>& damage, DiskAccess& disk, const Cancellation& cancellation) {
  const File lock = lock_for_writing(request.model_root);
  model.inventory->check_no_drive_is_shared();
  Background background(kRefillWorkers, request.notice, cancellation);
  Refiller refiller(model, disk, background.notice());
  const auto for_each_copy = [&](const std::string& activity, auto work) {
    uint64_t total_bytes = 0;
    for (const DamagedCopy& copy : damage) total_bytes += copy.extent.size_bytes;
    std::atomic<uint64_t> done_bytes = 0;
    const ByteProgress progress = request.progress(activity);
    const auto work_on = [&](size_t index, const Cancellation& stopping) {
      (refiller.*work)(damage[index], stopping);
      done_bytes += damage[index].extent.size_bytes;
    };
    background.for_each(damage.size(), work_on, [&] {
      if (progress) progress(done_bytes, total_bytes);
    });
  };
  for_each_copy("examining the damage", &Refiller::examine);
  std::vector<std::string> lines = refiller.leave_out_other_weights(damage, request.notice);
  for_each_copy("repairing", &Refiller::refill);
  return lines;
}

}  // namespace millrace

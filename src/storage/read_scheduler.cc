#include "storage/read_scheduler.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "base/error.h"

namespace millrace {

struct Fetch {
  std::string name;
  ShardRange range;
  std::vector<Extent> extents;
  std::shared_ptr<HostMemory> buffer;
  size_t missing = 0;
  std::string failure;

  bool ended() const { return missing == 0 || !failure.empty(); }
  std::byte* address_of(uint64_t shard_offset) const {
    return buffer->data() + (shard_offset - round_down(extents.front().shard_offset, kPageBytes));
  }
};

class ReadScheduler::Core : public std::enable_shared_from_this<Core> {
 public:
  struct Piece {
    std::weak_ptr<Fetch> fetch;
    size_t extent = 0;
  };
  struct Lane {
    Drive* drive = nullptr;
    std::deque<Piece> waiting;
    size_t in_flight = 0;
  };

  // Called with the mutex held.
  void feed(Lane& lane) {
    for (; lane.drive != nullptr && lane.in_flight < kMaxReadsInFlight / 2 && !lane.waiting.empty();
         lane.waiting.pop_front()) {
      const Piece piece = lane.waiting.front();
      const std::shared_ptr<Fetch> fetch = piece.fetch.lock();
      if (!fetch || fetch->ended()) continue;
      const Extent& extent = fetch->extents[piece.extent];
      const Home& home = extent.homes.front();
      const uint64_t lead_bytes = home.offset % kPageBytes;
      const std::span destination(fetch->address_of(extent.shard_offset) - lead_bytes,
                                  round_up(lead_bytes + extent.size_bytes, kPageBytes));
      ++lane.in_flight;
      lane.drive->submit({home.file, home.offset - lead_bytes, destination,
                          [core = shared_from_this(), &lane, piece, buffer = fetch->buffer](int64_t result) {
                            core->complete(lane, piece, result);
                          }});
    }
  }

  std::mutex mutex;
  std::condition_variable fetch_ended;
  std::vector<Lane> lanes;

 private:
  void complete(Lane& lane, const Piece& piece, int64_t result) {
    const std::lock_guard lock(mutex);
    --lane.in_flight;
    if (const std::shared_ptr<Fetch> fetch = piece.fetch.lock()) {
      const Extent& extent = fetch->extents[piece.extent];
      const Home& home = extent.homes.front();
      if (result >= static_cast<int64_t>(home.offset % kPageBytes + extent.size_bytes)) {
        --fetch->missing;
      } else {
        fetch->failure = fmt::format("cannot read {} from {}: {}; check the drive, or download or copy that file again",
                                     fetch->name, quote_path(home.file->path()),
                                     result < 0 ? describe_errno(static_cast<int>(-result)) : "the file ends early");
      }
      if (fetch->ended()) fetch_ended.notify_one();
    }
    feed(lane);
  }
};

ReadScheduler::ReadScheduler(const WeightMap& map, std::vector<std::unique_ptr<Drive>> drives,
                             const Cancellation& cancellation)
    : map_(map), cancellation_(cancellation), drives_(std::move(drives)), core_(std::make_shared<Core>()) {
  for (const auto& drive : drives_) core_->lanes.push_back({drive.get()});
}

ReadScheduler::~ReadScheduler() {
  const std::lock_guard lock(core_->mutex);
  for (Core::Lane& lane : core_->lanes) lane.drive = nullptr;
}

std::shared_ptr<Fetch> ReadScheduler::start(const ShardRange& range, std::string name, const BufferPool& buffers) {
  require(buffer_bytes_for(range.size_bytes) <= buffers.buffer_bytes(), "a range fits its buffer");
  auto fetch = std::make_shared<Fetch>(Fetch{std::move(name), range, map_.extents_of(range), buffers.take()});
  fetch->missing = fetch->extents.size();
  const std::lock_guard lock(core_->mutex);
  for (size_t index = 0; index < fetch->extents.size(); ++index) {
    core_->lanes[fetch->extents[index].homes.front().drive].waiting.push_back({fetch, index});
  }
  for (Core::Lane& lane : core_->lanes) core_->feed(lane);
  return fetch;
}

bool ReadScheduler::has_ended(const Fetch& fetch) const {
  const std::lock_guard lock(core_->mutex);
  return fetch.ended();
}

void ReadScheduler::wait_for_any(std::span<const std::shared_ptr<Fetch>> fetches) const {
  constexpr std::chrono::milliseconds kCancellationPoll(50);
  std::unique_lock lock(core_->mutex);
  while (std::none_of(fetches.begin(), fetches.end(), [](const auto& fetch) { return fetch->ended(); })) {
    cancellation_.throw_if_requested();
    core_->fetch_ended.wait_for(lock, kCancellationPoll);
  }
}

Landed ReadScheduler::finish(const std::shared_ptr<Fetch>& fetch) const {
  wait_for_any({&fetch, 1});
  const std::lock_guard lock(core_->mutex);
  if (!fetch->failure.empty()) throw Error(fetch->failure);
  return {fetch->buffer, {fetch->address_of(fetch->range.offset), fetch->range.size_bytes}};
}

std::vector<std::unique_ptr<Drive>> make_drives(const WeightMap& map) {
  std::vector<std::unique_ptr<Drive>> drives;
  for (const DriveInfo& info : map.drives()) drives.push_back(make_drive(info.bypasses_cache));
  return drives;
}

}  // namespace millrace

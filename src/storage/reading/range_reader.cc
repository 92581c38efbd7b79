#include "storage/reading/range_reader.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace millrace {
namespace {

// A multiple of the extent, so that no extent is read for two parts.
constexpr uint64_t kPartBytes = 8 * kMaxExtentBytes;
constexpr size_t kPartsInFlight = 16;

struct Part {
  size_t range_index;
  uint64_t offset;
  std::shared_ptr<Fetch> fetch;
};

}  // namespace

// The extents that cover a part may reach beyond both of its ends.
RangeReader::RangeReader(ReadScheduler& scheduler)
    : scheduler_(scheduler), buffers_(ReadScheduler::buffer_bytes_for(kPartBytes + 2 * kMaxExtentBytes)) {}

void RangeReader::read(std::span<const NamedRange> ranges, const Sink& sink) {
  read_buffers(ranges, [&](size_t index, uint64_t offset, const Landed& part) { sink(index, offset, part.bytes); });
}

void RangeReader::read_buffers(std::span<const NamedRange> ranges, const BufferSink& sink) {
  std::deque<Part> parts;
  const auto deliver_oldest = [&] {
    sink(parts.front().range_index, parts.front().offset, scheduler_.finish(parts.front().fetch));
    parts.pop_front();
  };
  for (size_t index = 0; index < ranges.size(); ++index) {
    const ShardRange& range = ranges[index].range;
    const uint64_t end = range.offset + range.size_bytes;
    for (uint64_t offset = range.offset; offset < end;) {
      if (parts.size() == kPartsInFlight) deliver_oldest();
      const uint64_t size_bytes = std::min(end, round_down(offset, kPageBytes) + kPartBytes) - offset;
      parts.push_back({index, offset - range.offset,
                       scheduler_.start({range.shard, offset, size_bytes}, ranges[index].name, buffers_)});
      offset += size_bytes;
    }
  }
  while (!parts.empty()) deliver_oldest();
}

TileReader::TileReader(ReadScheduler& scheduler, std::vector<NamedRange> tiles, size_t buffers, size_t buffer_bytes)
    : scheduler_(&scheduler), tiles_(std::move(tiles)), ring_size_(buffers), pool_(buffer_bytes) {
  require(tiles_.empty() == (buffers == 0), "a ring has buffers if it has tiles");
  pool_.stock(buffers);
}

void TileReader::use_scheduler(ReadScheduler& scheduler) {
  scheduler_ = &scheduler;
  reading_.clear();
}

void TileReader::use_tiles(std::vector<NamedRange> tiles) {
  skip_to(0);
  tiles_ = std::move(tiles);
}

// As demands, tiles and experts are read in about the order of their use, and guesses only when the ring is full.
void TileReader::read_ahead(size_t held_buffers) {
  while (!tiles_.empty() && reading_.size() + held_buffers < ring_size_) {
    const NamedRange& tile = tiles_[(next_tile_ + reading_.size()) % tiles_.size()];
    reading_.push_back(scheduler_->start(tile.range, tile.name, pool_));
  }
}

bool TileReader::has_landed(size_t tile) const {
  return tile == next_tile_ && !reading_.empty() && scheduler_->status_of(*reading_.front()).ended;
}

Landed TileReader::take(size_t tile, size_t held_buffers) {
  require(tile < tiles_.size() && held_buffers < ring_size_, "a tile exists and has a buffer");
  if (tile != next_tile_) skip_to(tile);
  read_ahead(held_buffers);
  // It leaves the ring first, so that a read that fails is made anew next time.
  const std::shared_ptr<Fetch> fetch = std::move(reading_.front());
  reading_.pop_front();
  next_tile_ = (tile + 1) % tiles_.size();
  return scheduler_->finish(fetch);
}

// A drive keeps a buffer until its read ends, so the ring would grow if those that have begun were not waited for.
void TileReader::skip_to(size_t tile) {
  std::deque<std::shared_ptr<Fetch>> skipped = std::exchange(reading_, {});
  next_tile_ = tile;
  std::erase_if(skipped, [&](const auto& fetch) { return scheduler_->status_of(*fetch).bytes_begun == 0; });
  for (const std::shared_ptr<Fetch>& fetch : skipped) scheduler_->wait_for_any({&fetch, 1});
}

}  // namespace millrace

#include "storage/reading/range_reader.h"

#include <algorithm>
#include <deque>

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

}  // namespace millrace

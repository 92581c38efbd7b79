// Reading the trunk in order through the read scheduler: once into memory, or tile by tile in every pass.
#pragma once

#include <deque>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "storage/reading/read_scheduler.h"

namespace millrace {

// A weight or a part of one.
struct NamedRange {
  ShardRange range;
  std::string name;  // For errors.
};

// Streams ranges of any size through a few buffers, with the drives kept busy.
class RangeReader {
 public:
  // Gets a range's bytes in order, in parts that begin `offset` bytes into it. They are valid until it returns.
  using Sink = std::function<void(size_t range_index, uint64_t offset, std::span<const std::byte> bytes)>;
  // The same, for a caller that may keep a few of the parts.
  using BufferSink = std::function<void(size_t range_index, uint64_t offset, const Landed& part)>;

  explicit RangeReader(ReadScheduler& scheduler);

  void read(std::span<const NamedRange> ranges, const Sink& sink);
  void read_buffers(std::span<const NamedRange> ranges, const BufferSink& sink);

 private:
  ReadScheduler& scheduler_;
  BufferPool buffers_;
};

// Reads a list of ranges round and round through a ring of buffers, ahead of their use. The caller says how many of
// the buffers it still holds.
class TileReader {
 public:
  TileReader(ReadScheduler& scheduler, std::vector<NamedRange> tiles, size_t buffers, size_t buffer_bytes);

  // The earlier scheduler may be gone.
  void use_scheduler(ReadScheduler& scheduler);

  // Goes round these from now on, which fit its buffers.
  void use_tiles(std::vector<NamedRange> tiles);

  size_t buffers() const { return ring_size_; }
  void read_ahead(size_t held_buffers);
  // Whether take() would not wait.
  bool has_landed(size_t tile) const;
  // Any tile but the one after the last costs what was read ahead. One buffer must be free for it.
  Landed take(size_t tile, size_t held_buffers);

 private:
  void skip_to(size_t tile);

  ReadScheduler* scheduler_;
  std::vector<NamedRange> tiles_;
  size_t ring_size_;
  BufferPool pool_;
  size_t next_tile_ = 0;
  std::deque<std::shared_ptr<Fetch>> reading_;  // From next_tile_ on.
};

}  // namespace millrace

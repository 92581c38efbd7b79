#pragma once

#include <functional>
#include <span>
#include <string>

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

}  // namespace millrace

#pragma once

#include <deque>
#include <vector>

#include "storage/reading/range_reader.h"

namespace millrace {

// Reads a list of ranges round and round through a ring of buffers, ahead of their use. The caller says how many of
// the buffers it still holds.
class TileReader {
 public:
  TileReader(ReadScheduler& scheduler, std::vector<NamedRange> tiles, size_t buffers, size_t buffer_bytes);

  // The earlier scheduler may be gone.
  void use_scheduler(ReadScheduler& scheduler);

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

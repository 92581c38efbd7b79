#pragma once

#include <functional>
#include <memory>

#include "base/host_memory.h"

namespace millrace {

// Recycles read buffers of one size, since fresh pages cost more than the read that fills them. A buffer returns when
// its last holder lets go, so one that a drive or a backend still uses is never handed out again. Thread-safe; copies
// share the pool.
class BufferPool {
 public:
  // Buffers may come in slabs, for a GPU that reads them in place and is slowed by many separate ones.
  explicit BufferPool(size_t buffer_bytes, size_t slab_buffers = 1);
  // How many more than it is trimmed to such a pool may keep.
  static size_t spare_buffers(size_t slab_buffers);

  size_t buffer_bytes() const;
  std::shared_ptr<HostMemory> take() const;
  // Makes this many buffers ready ahead of need. `prepare` sees each, on the calling thread.
  using Preparation = std::function<void(const HostMemory&)>;
  void stock(size_t count, const Preparation& prepare = {}) const;
  // Frees buffers that nobody holds, until no more than `count` exist. Slabs are given up whole, and each is freed
  // with the last of its buffers. Returns whether any was.
  bool trim(size_t count) const;
  bool has_given_up(const HostMemory& buffer) const;

 private:
  struct Shelf;
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace millrace

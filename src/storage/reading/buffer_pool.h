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
  explicit BufferPool(size_t buffer_bytes);

  size_t buffer_bytes() const;
  std::shared_ptr<HostMemory> take() const;
  // Makes this many buffers ready ahead of need. `prepare` sees each, on the calling thread.
  using Preparation = std::function<void(const HostMemory&)>;
  void stock(size_t count, const Preparation& prepare = {}) const;
  // Frees buffers that nobody holds, until no more than `count` exist.
  void trim(size_t count) const;

 private:
  struct Shelf;
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace millrace

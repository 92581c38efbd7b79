#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/host_memory.h"

namespace millrace {

// A point in a backend's operations or copies. Null is one that has passed. It must not outlive the backend.
using Fence = std::shared_ptr<const void>;

// Copies between the host's memory and a backend's own, beside its operations. Uploads take effect in order, and so do
// downloads; only fences order them against each other and against operations. The backend's thread calls it.
class Link {
 public:
  virtual ~Link() = default;

  // What Backend::allocate() can still give.
  virtual uint64_t free_memory_bytes() const = 0;
  // Whether that comes out of the host's memory, as with an integrated GPU.
  virtual bool shares_host_memory() const { return false; }
  // Equal for links to the same card, which share its free memory.
  virtual uintptr_t card() const { return reinterpret_cast<uintptr_t>(this); }
  // For benchmarks: makes every copy take this many times as long, by repeating it.
  virtual void slow_down(double /*factor*/) {}

  // Lets copies use this memory directly, for as long as it lives. Slow the first time, and free afterwards. Where the
  // system refuses, they go through other memory, and the caller waits for most of each.
  virtual void pin(const HostMemory& memory) = 0;
  // These start once `after` has passed, though an upload may read `host` at once. `host` has been given to pin(), and
  // the caller keeps it until the result has passed.
  virtual Fence start_upload(std::span<const std::byte> host, void* destination, const Fence& after) = 0;
  virtual Fence start_download(const void* source, std::span<std::byte> host, const Fence& after) = 0;

  // The end of the operations that are queued so far.
  virtual Fence mark_operations() = 0;
  // Operations that are queued from now on wait for it. The caller does not.
  virtual void hold_operations(const Fence& until) = 0;

  virtual bool has_passed(const Fence& fence) = 0;
  virtual void wait_for(const Fence& fence) = 0;

  // One short trial each, of the backend's own memory and of its float32 arithmetic (a multiply-add is two).
  virtual double measure_memory_bytes_per_second() = 0;
  virtual double measure_operations_per_second() = 0;
};

}  // namespace millrace

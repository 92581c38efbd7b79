#pragma once

#include <array>
#include <span>

#include "base/threads.h"
#include "base/units.h"
#include "compute/cuda/runtime.h"

namespace millrace::cuda {

// A few pinned slots, through which memory that is not pinned reaches the GPU and comes back. Cores fill or empty one
// slot while the link carries another.
class StagingRing {
 public:
  static constexpr size_t kSlots = 8;
  static constexpr size_t kSlotBytes = 4 * kMiB;

  StagingRing();

  // Both are done with `host` when they return. The last pieces of an upload are then still queued on `stream`, whose
  // work must end before the ring does.
  void upload(std::span<const std::byte> host, std::byte* destination, cudaStream_t stream);
  void download(const std::byte* source, std::span<std::byte> host, cudaStream_t stream);

 private:
  std::byte* address_of(size_t slot) const { return memory_.get() + slot * kSlotBytes; }
  void wait_for(size_t slot) const;
  void start_copy(const std::byte* from, std::byte* to, size_t size_bytes, size_t slot, cudaStream_t stream) const;

  std::unique_ptr<std::byte, cudaError_t (*)(void*)> memory_{nullptr, cudaFreeHost};
  std::array<Event, kSlots> carried_;  // The end of each slot's last copy over the link.
  size_t next_slot_ = 0;
  ThreadPool cores_;
};

}  // namespace millrace::cuda

#pragma once

#include <functional>
#include <map>

#include "base/units.h"
#include "compute/backend.h"

namespace millrace {

// A GPU's own memory, cut from few large slabs. NVIDIA's driver rounds each allocation up to 2 MiB, which would waste a
// fifth of every page and state. Other drivers allow only 4,096 allocations, and Metal is told of each again after
// every barrier.
class GpuHeap {
 public:
  static constexpr uint64_t kAlignmentBytes = 256;
  static constexpr uint64_t kDriverStepBytes = 2 * kMiB;
  // Of a slab that pieces share.
  static constexpr uint64_t kMostSharedBytes = 128 * kMiB;

  using AllocateSlab = std::function<std::unique_ptr<Buffer>(uint64_t size_bytes)>;
  // Returns when no queued kernel or copy can touch the GPU's memory any more. It must not throw.
  using WaitForWork = std::function<void()>;

  GpuHeap(AllocateSlab allocate_slab, WaitForWork wait_for_work, uint64_t most_slab_bytes = UINT64_MAX)
      : allocate_slab_(std::move(allocate_slab)),
        wait_for_work_(std::move(wait_for_work)),
        most_piece_bytes_(most_slab_bytes - kAlignmentBytes) {}

  // What a piece of this size takes.
  static uint64_t aligned(uint64_t size_bytes) { return round_up(std::max<uint64_t>(size_bytes, 1), kAlignmentBytes); }

  uint64_t most_piece_bytes() const { return most_piece_bytes_; }
  // What the driver has given, and the part of it that no piece uses.
  uint64_t held_bytes() const { return held_bytes_; }
  uint64_t idle_bytes() const { return held_bytes_ - taken_bytes_; }

  // Not zeroed. Freeing it waits for the GPU's work, since the next piece may take its place at once.
  std::unique_ptr<Buffer> allocate(uint64_t size_bytes);
  const Buffer& slab_of(const void* address) const;

 private:
  class Piece;
  struct Slab {
    std::unique_ptr<Buffer> memory;
    uint64_t usable_bytes = 0;
    std::map<std::byte*, uint64_t> gaps;  // With their sizes.
  };

  uint64_t count_pieces_of_a_slab(uint64_t piece_bytes) const;
  Slab& add_slab(uint64_t piece_bytes);
  std::byte* take(uint64_t size_bytes);
  void give_back(std::byte* start, uint64_t size_bytes);

  AllocateSlab allocate_slab_;
  WaitForWork wait_for_work_;
  uint64_t most_piece_bytes_;
  std::map<const void*, Slab, std::greater<>> slabs_;
  uint64_t held_bytes_ = 0;
  uint64_t taken_bytes_ = 0;
};

}  // namespace millrace

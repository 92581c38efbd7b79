#include "compute/cuda/pinned_ranges.h"

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>

#include "base/units.h"
#include "compute/cuda/runtime.h"

namespace millrace::cuda {
namespace {

constexpr uint64_t kHeadroomBytes = 192 * kMiB;

}  // namespace

struct PinnedRanges::Ranges {
  struct Range {
    size_t size_bytes;
    uint64_t turn;
  };

  void unpin(std::byte* start) {
    const auto found = by_start.find(start);
    if (found == by_start.end()) return;
    cudaHostUnregister(start);
    pinned_bytes -= found->second.size_bytes;
    by_start.erase(found);
  }

  std::mutex mutex;
  std::map<std::byte*, Range, std::less<>> by_start;
  uint64_t turns = 0;
  uint64_t pinned_bytes = 0;
  uint64_t limit_bytes = std::numeric_limits<uint64_t>::max();
};

PinnedRanges::PinnedRanges() : ranges_(std::make_shared<Ranges>()) {}

void PinnedRanges::try_to_pin(const HostMemory& memory) {
  if (memory.size_bytes() == 0 || holds(memory.bytes())) return;
  memory.set_pin(nullptr);  // It may have another link's, or one that was taken back.
  const std::lock_guard lock(ranges_->mutex);
  if (ranges_->pinned_bytes + memory.size_bytes() > ranges_->limit_bytes) return;
  if (cudaHostRegister(memory.data(), memory.size_bytes(), cudaHostRegisterPortable) != cudaSuccess)
    return make_headroom();
  ranges_->by_start[memory.data()] = {memory.size_bytes(), ranges_->turns++};
  ranges_->pinned_bytes += memory.size_bytes();
  memory.set_pin(std::shared_ptr<std::byte>(memory.data(), [ranges = ranges_](std::byte* start) {
    const std::lock_guard unpinning(ranges->mutex);
    ranges->unpin(start);
  }));
}

// The earliest stay: they are the buffers that every read passes through.
void PinnedRanges::make_headroom() {
  cudaGetLastError();  // Otherwise a later call would report the refusal.
  check(cudaDeviceSynchronize(), "compute or copy");
  ranges_->limit_bytes = ranges_->pinned_bytes - std::min(ranges_->pinned_bytes, kHeadroomBytes);
  while (ranges_->pinned_bytes > ranges_->limit_bytes) {
    const auto latest =
        std::ranges::max_element(ranges_->by_start, {}, [](const auto& pin) { return pin.second.turn; });
    ranges_->unpin(latest->first);
  }
}

bool PinnedRanges::holds(std::span<const std::byte> bytes) const {
  const std::lock_guard lock(ranges_->mutex);
  auto range = ranges_->by_start.upper_bound(bytes.data());
  if (range == ranges_->by_start.begin()) return false;
  --range;
  return std::less_equal<>()(bytes.data() + bytes.size(), range->first + range->second.size_bytes);
}

}  // namespace millrace::cuda

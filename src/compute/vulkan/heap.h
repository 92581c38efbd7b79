#pragma once

#include <map>

#include "compute/vulkan/device.h"

namespace millrace::vulkan {

// The GPU's own memory, cut from few large slabs. Some drivers allow only 4,096 allocations, and Metal is told of each
// again after every barrier.
class Heap {
 public:
  static constexpr uint64_t kAlignmentBytes = 256;

  explicit Heap(const Device& device) : device_(device) {}

  uint64_t most_piece_bytes() const { return device_.adapter().most_allocation_bytes - kAlignmentBytes; }
  uint64_t free_bytes() const;
  // Sizes are multiples of the alignment, and not 0.
  VkDeviceAddress take(uint64_t size_bytes);
  void give_back(VkDeviceAddress start, uint64_t size_bytes);
  Place place_of(VkDeviceAddress address) const;

 private:
  struct Slab {
    Allocation memory;
    uint64_t usable_bytes = 0;
    std::map<VkDeviceAddress, uint64_t> gaps;  // With their sizes.
  };

  Slab& add_slab(uint64_t piece_bytes);

  const Device& device_;
  std::map<VkDeviceAddress, Slab, std::greater<>> slabs_;
  uint64_t slab_bytes_ = 0;
};

}  // namespace millrace::vulkan

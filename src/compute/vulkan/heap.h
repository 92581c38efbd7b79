#pragma once

#include "compute/gpu_heap.h"
#include "compute/vulkan/device.h"

namespace millrace::vulkan {

// A GpuHeap whose slabs are Vulkan's buffers.
class Heap : public GpuHeap {
 public:
  Heap(const Device& device, WaitForWork wait_for_work);

  uint64_t free_bytes() const;
  Place place_of(VkDeviceAddress address) const;

 private:
  const Device& device_;
};

}  // namespace millrace::vulkan

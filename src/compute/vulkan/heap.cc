#include "compute/vulkan/heap.h"

#include <algorithm>

namespace millrace::vulkan {
namespace {

struct HeapSlab final : Buffer {
  HeapSlab(const Device& device, uint64_t slab_bytes) : memory(device, MemoryKind::kGpu, slab_bytes) {}

  std::byte* address() const override { return pointer_to(memory.start().address); }
  size_t size_bytes() const override { return memory.size_bytes(); }

  Allocation memory;
};

}  // namespace

Heap::Heap(const Device& device, WaitForWork wait_for_work)
    : GpuHeap([&device](uint64_t size_bytes) { return std::make_unique<HeapSlab>(device, size_bytes); },
              std::move(wait_for_work), device.adapter().most_allocation_bytes),
      device_(device) {}

uint64_t Heap::free_bytes() const {
  const uint64_t heap_bytes = device_.adapter().memory_bytes;
  return device_.heap_room_bytes().value_or(heap_bytes - std::min(heap_bytes, held_bytes()));
}

Place Heap::place_of(VkDeviceAddress address) const {
  const Place& start = static_cast<const HeapSlab&>(slab_of(pointer_to(address))).memory.start();
  return start.plus(address - start.address);
}

}  // namespace millrace::vulkan

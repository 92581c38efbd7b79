// An open GPU, and single allocations of memory for it.
#pragma once

#include <memory>
#include <optional>

#include "compute/vulkan/adapter.h"

namespace millrace::vulkan {

class Device {
 public:
  struct QueueSlot {
    uint32_t family = 0;
    uint32_t index = 0;
  };

  Device(std::shared_ptr<const Instance> instance, Adapter adapter);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device() { api().vkDestroyDevice(handle_, nullptr); }

  const Instance& api() const { return *instance_; }
  const Adapter& adapter() const { return adapter_; }
  VkDevice handle() const { return handle_; }

  // Copies have queues of their own if the GPU has any to spare.
  QueueSlot operations() const { return operations_; }
  QueueSlot uploads() const { return uploads_; }
  QueueSlot downloads() const { return downloads_; }

  // The first of the `allowed` types of memory that has all the flags. One that is the GPU's is in its largest heap,
  // unless the host can see it.
  std::optional<uint32_t> find_memory_type(uint32_t allowed, VkMemoryPropertyFlags flags) const;
  // What the largest heap still has for this process, if the driver tells.
  std::optional<uint64_t> heap_room_bytes() const;

  // Returns an owner that destroys the object.
  template <typename Handle>
  std::shared_ptr<std::remove_pointer_t<Handle>> own(Handle object,
                                                     void (*destroy)(VkDevice, Handle,
                                                                     const VkAllocationCallbacks*)) const {
    return {object, [device = handle_, destroy](Handle ended) { destroy(device, ended, nullptr); }};
  }

 private:
  std::vector<VkDeviceQueueCreateInfo> choose_queues();

  std::shared_ptr<const Instance> instance_;
  Adapter adapter_;
  VkPhysicalDeviceMemoryProperties2 memory_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  QueueSlot operations_;
  QueueSlot uploads_;
  QueueSlot downloads_;
  VkDevice handle_ = VK_NULL_HANDLE;
};

template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

// Where some bytes begin, as copies and kernels name it.
struct Place {
  VkBuffer buffer = VK_NULL_HANDLE;
  uint64_t offset = 0;
  VkDeviceAddress address = 0;  // 0 in memory that is only for copies.
  std::byte* mapped = nullptr;  // Null if the host cannot see it.

  Place plus(uint64_t bytes) const {
    return {buffer, offset + bytes, address + bytes, mapped ? mapped + bytes : nullptr};
  }
};

// The rest of the program sees a GPU's addresses as pointers, which it never follows.
inline VkDeviceAddress address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
// NOLINTNEXTLINE(performance-no-int-to-ptr)
inline std::byte* pointer_to(VkDeviceAddress address) { return reinterpret_cast<std::byte*>(address); }

enum class MemoryKind : uint8_t {
  kGpu,
  kToKernels,  // The host writes it and kernels read it, so it is the GPU's if the host can see any of that.
  kHost,
};

// Memory and a buffer over all of it. No work may still use it when it ends, and it must not outlive its device.
class Allocation {
 public:
  Allocation(const Device& device, MemoryKind kind, uint64_t size_bytes);
  // Over whole pages of the host's. None if the driver refuses.
  static std::optional<Allocation> import_pages(const Device& device, std::span<std::byte> pages, bool is_for_kernels);

  const Place& start() const { return start_; }
  uint64_t size_bytes() const { return size_bytes_; }

 private:
  Allocation(const Device& device, uint64_t size_bytes, bool is_for_kernels)
      : device_(&device), size_bytes_(size_bytes), is_for_kernels_(is_for_kernels) {}

  VkResult make_buffer(const void* extension, VkMemoryRequirements& needs);
  VkResult bind_memory(const void* extension, uint64_t size_bytes, uint32_t type);

  const Device* device_;
  uint64_t size_bytes_;
  bool is_for_kernels_;
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  Place start_;
};

}  // namespace millrace::vulkan

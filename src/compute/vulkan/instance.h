// Vulkan's loader, opened while the program runs, so that it starts on a machine that has none.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <string_view>
#include <vector>

namespace millrace::vulkan {

// clang-format off
#define MILLRACE_VULKAN_FUNCTIONS(X) \
  X(vkAllocateCommandBuffers) X(vkAllocateMemory) X(vkBeginCommandBuffer) X(vkBindBufferMemory) X(vkCmdBindPipeline) \
  X(vkCmdCopyBuffer) X(vkCmdDispatch) X(vkCmdFillBuffer) X(vkCmdPipelineBarrier) X(vkCmdPushConstants) \
  X(vkCreateBuffer) X(vkCreateCommandPool) X(vkCreateComputePipelines) X(vkCreateDevice) X(vkCreatePipelineLayout) \
  X(vkCreateSemaphore) X(vkCreateShaderModule) X(vkDestroyBuffer) X(vkDestroyCommandPool) X(vkDestroyDevice) \
  X(vkDestroyInstance) X(vkDestroyPipeline) X(vkDestroyPipelineLayout) X(vkDestroySemaphore) X(vkDestroyShaderModule) \
  X(vkEndCommandBuffer) X(vkEnumerateDeviceExtensionProperties) X(vkEnumeratePhysicalDevices) X(vkFreeMemory) \
  X(vkGetBufferDeviceAddress) X(vkGetBufferMemoryRequirements) X(vkGetDeviceQueue) \
  X(vkGetMemoryHostPointerPropertiesEXT) X(vkGetPhysicalDeviceFeatures2) X(vkGetPhysicalDeviceMemoryProperties2) \
  X(vkGetPhysicalDeviceProperties2) X(vkGetPhysicalDeviceQueueFamilyProperties) X(vkGetSemaphoreCounterValue) \
  X(vkMapMemory) X(vkQueueSubmit) X(vkWaitSemaphores)
// clang-format on

// Making one throws an Error if there is no loader or no driver.
struct Instance {
  Instance();
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance() { vkDestroyInstance(handle, nullptr); }

  VkInstance handle = VK_NULL_HANDLE;
#define MILLRACE_DECLARE_FUNCTION(name) PFN_##name name = nullptr;
  MILLRACE_VULKAN_FUNCTIONS(MILLRACE_DECLARE_FUNCTION)
#undef MILLRACE_DECLARE_FUNCTION
};

// Throws an Error unless all is well. `action` completes "the GPU failed to".
void check(VkResult result, std::string_view action);

// Vulkan's two calls for a list. `fill` takes a count and the items.
template <typename Item, typename Fill>
std::vector<Item> list_of(Fill fill) {
  uint32_t count = 0;
  fill(&count, nullptr);
  std::vector<Item> items(count);
  if (count > 0) fill(&count, items.data());
  items.resize(count);
  return items;
}

bool has_extension(const std::vector<VkExtensionProperties>& extensions, std::string_view name);

}  // namespace millrace::vulkan

#include "compute/vulkan/device.h"

#include <algorithm>

#include "base/error.h"

namespace millrace::vulkan {
namespace {

constexpr VkMemoryPropertyFlags kMapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr auto kHostPages = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

// The best first.
std::vector<VkMemoryPropertyFlags> flags_for(MemoryKind kind) {
  if (kind == MemoryKind::kGpu) return {VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT};
  if (kind == MemoryKind::kToKernels) return {kMapped | VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, kMapped};
  return {kMapped | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, kMapped};
}

}  // namespace

Device::Device(std::shared_ptr<const Instance> instance, Adapter adapter)
    : instance_(std::move(instance)), adapter_(std::move(adapter)) {
  require(adapter_.lack.empty(), "only a GPU that has all that the kernels need is opened");
  api().vkGetPhysicalDeviceMemoryProperties2(adapter_.handle, &memory_);
  std::vector<const char*> extensions;
  if (adapter_.import_alignment_bytes > 0) extensions.push_back(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
  if (adapter_.reports_budget) extensions.push_back(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  if (adapter_.is_portability_subset) extensions.push_back(kPortabilitySubsetExtension);
  if (adapter_.float_rules.has_fma) extensions.push_back(kFmaExtension);

  FmaFeatures fma{.has_float32 = VK_TRUE};
  const VkPhysicalDeviceVulkan12Features features_12{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                                     .pNext = adapter_.float_rules.has_fma ? &fma : nullptr,
                                                     .timelineSemaphore = VK_TRUE,
                                                     .bufferDeviceAddress = VK_TRUE};
  const VkPhysicalDeviceFeatures features{.shaderInt64 = VK_TRUE};
  const std::vector<VkDeviceQueueCreateInfo> queues = choose_queues();
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features_12,
                                .queueCreateInfoCount = static_cast<uint32_t>(queues.size()),
                                .pQueueCreateInfos = queues.data(),
                                .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                .ppEnabledExtensionNames = extensions.data(),
                                .pEnabledFeatures = &features};
  check(api().vkCreateDevice(adapter_.handle, &info, nullptr, &handle_), "start");
}

// Computing avoids the queue that draws the desktop, if it can.
std::vector<VkDeviceQueueCreateInfo> Device::choose_queues() {
  static constexpr float kPriorities[] = {0.5F, 0.5F};
  const auto families = list_of<VkQueueFamilyProperties>([&](uint32_t* count, VkQueueFamilyProperties* items) {
    api().vkGetPhysicalDeviceQueueFamilyProperties(adapter_.handle, count, items);
  });
  const auto find = [&](VkQueueFlags wanted, VkQueueFlags unwanted) -> std::optional<uint32_t> {
    for (uint32_t family = 0; family < families.size(); ++family) {
      if ((families[family].queueFlags & (wanted | unwanted)) == wanted) return family;
    }
    return std::nullopt;
  };
  std::vector<VkDeviceQueueCreateInfo> queues;
  const auto open = [&](uint32_t family, uint32_t count) {
    queues.push_back({VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, family, count, kPriorities});
    return QueueSlot{family, count - 1};
  };
  operations_ = uploads_ = downloads_ =
      open(find(VK_QUEUE_COMPUTE_BIT, VK_QUEUE_GRAPHICS_BIT).value_or(find(VK_QUEUE_COMPUTE_BIT, 0).value_or(0)), 1);
  if (const auto copying = find(VK_QUEUE_TRANSFER_BIT, VK_QUEUE_COMPUTE_BIT | VK_QUEUE_GRAPHICS_BIT)) {
    downloads_ = open(*copying, std::min(families[*copying].queueCount, 2U));
    uploads_ = {*copying, 0};
  } else if (const auto drawing = find(VK_QUEUE_GRAPHICS_BIT, 0); drawing && drawing != operations_.family) {
    uploads_ = downloads_ = open(*drawing, 1);
  }
  return queues;
}

std::optional<uint32_t> Device::find_memory_type(uint32_t allowed, VkMemoryPropertyFlags flags) const {
  for (uint32_t type = 0; type < memory_.memoryProperties.memoryTypeCount; ++type) {
    const auto& [type_flags, heap] = memory_.memoryProperties.memoryTypes[type];
    if (flags == VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT && heap != adapter_.heap) continue;
    if ((allowed >> type & 1) != 0 && (type_flags & flags) == flags) return type;
  }
  return std::nullopt;
}

std::optional<uint64_t> Device::heap_room_bytes() const {
  if (!adapter_.reports_budget) return std::nullopt;
  VkPhysicalDeviceMemoryBudgetPropertiesEXT heaps{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, &heaps};
  api().vkGetPhysicalDeviceMemoryProperties2(adapter_.handle, &memory);
  const uint64_t budget_bytes = heaps.heapBudget[adapter_.heap];
  return budget_bytes - std::min<uint64_t>(budget_bytes, heaps.heapUsage[adapter_.heap]);
}

Allocation::Allocation(const Device& device, MemoryKind kind, uint64_t size_bytes)
    : Allocation(device, size_bytes, true) {
  VkMemoryRequirements needs{};
  check(make_buffer(nullptr, needs), "allocate memory");
  VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  for (const VkMemoryPropertyFlags flags : flags_for(kind)) {
    const std::optional<uint32_t> type = device.find_memory_type(needs.memoryTypeBits, flags);
    if (type && result != VK_SUCCESS) result = bind_memory(nullptr, needs.size, *type);
  }
  check(result, "allocate " + format_bytes(size_bytes));
  if (kind == MemoryKind::kGpu) return;
  void* mapped = nullptr;
  check(device.api().vkMapMemory(device.handle(), memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapped), "map its memory");
  start_.mapped = static_cast<std::byte*>(mapped);
}

std::optional<Allocation> Allocation::import_pages(const Device& device, std::span<std::byte> pages,
                                                   bool is_for_kernels) {
  Allocation imported(device, pages.size(), is_for_kernels);
  const VkExternalMemoryBufferCreateInfo external{VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, nullptr,
                                                  kHostPages};
  VkMemoryRequirements needs{};
  VkMemoryHostPointerPropertiesEXT offered{VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  if (imported.make_buffer(&external, needs) != VK_SUCCESS || needs.size > pages.size() ||
      device.api().vkGetMemoryHostPointerPropertiesEXT(device.handle(), kHostPages, pages.data(), &offered) !=
          VK_SUCCESS)
    return std::nullopt;
  const std::optional<uint32_t> type = device.find_memory_type(needs.memoryTypeBits & offered.memoryTypeBits, kMapped);
  const VkImportMemoryHostPointerInfoEXT pointer{VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT, nullptr,
                                                 kHostPages, pages.data()};
  if (!type || imported.bind_memory(&pointer, pages.size(), *type) != VK_SUCCESS) return std::nullopt;
  imported.start_.mapped = pages.data();
  return imported;
}

VkResult Allocation::make_buffer(const void* extension, VkMemoryRequirements& needs) {
  const Instance& api = device_->api();
  const uint32_t families[] = {device_->operations().family, device_->uploads().family};
  VkBufferCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .pNext = extension,
      .size = size_bytes_,
      .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT,
      .sharingMode = families[0] == families[1] ? VK_SHARING_MODE_EXCLUSIVE : VK_SHARING_MODE_CONCURRENT,
      .queueFamilyIndexCount = 2,
      .pQueueFamilyIndices = families};
  if (is_for_kernels_) info.usage |= VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
  const VkResult result = api.vkCreateBuffer(device_->handle(), &info, nullptr, &start_.buffer);
  if (result != VK_SUCCESS) return result;
  buffer_ = device_->own(start_.buffer, api.vkDestroyBuffer);
  api.vkGetBufferMemoryRequirements(device_->handle(), start_.buffer, &needs);
  return VK_SUCCESS;
}

VkResult Allocation::bind_memory(const void* extension, uint64_t size_bytes, uint32_t type) {
  const Instance& api = device_->api();
  const VkMemoryAllocateFlagsInfo flags{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, extension,
                                        VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, is_for_kernels_ ? &flags : extension,
                                  size_bytes, type};
  VkDeviceMemory memory = VK_NULL_HANDLE;
  VkResult result = api.vkAllocateMemory(device_->handle(), &info, nullptr, &memory);
  if (result != VK_SUCCESS) return result;
  memory_ = device_->own(memory, api.vkFreeMemory);
  result = api.vkBindBufferMemory(device_->handle(), start_.buffer, memory, 0);
  const VkBufferDeviceAddressInfo buffer{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr, start_.buffer};
  if (result == VK_SUCCESS && is_for_kernels_)
    start_.address = api.vkGetBufferDeviceAddress(device_->handle(), &buffer);
  return result;
}

}  // namespace millrace::vulkan

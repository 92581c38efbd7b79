#include "compute/vulkan/adapter.h"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include "base/checksum.h"
#include "base/error.h"
#include "base/units.h"
#include "compute/vulkan/shaders.h"

namespace millrace::vulkan {
namespace {

constexpr uint32_t kNvidia = 0x10de;
constexpr uint32_t kAmd = 0x1002;
// Linux's amdgpu looks up every imported page at each submission, so it gets no more than a ring of read buffers.
constexpr uint64_t kMostAmdImportedBytes = 512 * kMiB;

// All that the driver is asked about one GPU. Its parts point to each other.
struct Answers {
  Answers(const Instance& api, VkPhysicalDevice handle) {
    extensions = list_of<VkExtensionProperties>([&](uint32_t* count, VkExtensionProperties* items) {
      api.vkEnumerateDeviceExtensionProperties(handle, nullptr, count, items);
    });
    api.vkGetPhysicalDeviceMemoryProperties2(handle, &memory);
    api.vkGetPhysicalDeviceProperties2(handle, &base);
    if (base.properties.apiVersion < VK_API_VERSION_1_2) return;
    const auto ask = [](auto& head, auto& part) { part.pNext = std::exchange(head.pNext, &part); };
    ask(base, version_11);
    ask(base, version_12);
    if (base.properties.apiVersion >= VK_API_VERSION_1_3) ask(base, buffers);
    if (has_extension(extensions, VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME)) ask(base, imports);
    api.vkGetPhysicalDeviceProperties2(handle, &base);
    ask(features, features_12);
    if (has_extension(extensions, kFmaExtension)) features_12.pNext = &fma;
    api.vkGetPhysicalDeviceFeatures2(handle, &features);
  }

  std::string find_lack() const {
    const VkPhysicalDeviceLimits& limits = base.properties.limits;
    const std::pair<bool, const char*> needs[] = {
        {base.properties.apiVersion >= VK_API_VERSION_1_2, "Vulkan 1.2"},
        {features_12.bufferDeviceAddress != 0, "buffer device addresses"},
        {features_12.timelineSemaphore != 0, "timeline semaphores"},
        {features.features.shaderInt64 != 0, "64-bit integers"},
        {version_12.shaderSignedZeroInfNanPreserveFloat32 != 0, "IEEE zeros, infinities and NaN"},
        {(version_11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT) != 0 &&
             version_11.subgroupSize >= 4,
         "shuffles among four threads"},
        {limits.maxComputeSharedMemorySize >= 32 * kKiB, "32 KiB of shared memory"},
        {std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]) >= 256,
         "workgroups of 256 threads"}};
    for (const auto& [is_met, need] : needs) {
      if (!is_met) return need;
    }
    return "";
  }

  uint64_t identity() const {
    const VkPhysicalDeviceProperties& properties = base.properties;
    const std::string text =
        fmt::format("{} {} {} {} {} {} {}", properties.deviceName, properties.driverVersion, version_12.driverName,
                    version_12.driverInfo, checksum_of(std::as_bytes(std::span(version_11.deviceUUID))),
                    checksum_of(std::as_bytes(std::span(properties.pipelineCacheUUID))), checksum_of_shaders());
    return checksum_of(std::as_bytes(std::span(text))) + version_11.subgroupSize;
  }

  std::vector<VkExtensionProperties> extensions;
  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  VkPhysicalDeviceProperties2 base{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceVulkan11Properties version_11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the driver fills it in.
  VkPhysicalDeviceVulkan12Properties version_12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
  VkPhysicalDeviceMaintenance4Properties buffers{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES, nullptr,
                                                 UINT64_MAX};
  VkPhysicalDeviceExternalMemoryHostPropertiesEXT imports{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
  VkPhysicalDeviceFeatures2 features{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan12Features features_12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  FmaFeatures fma;
};

void describe_memory(const Answers& answers, Adapter& adapter) {
  const VkPhysicalDeviceMemoryProperties& memory = answers.memory.memoryProperties;
  for (uint32_t heap = 0; heap < memory.memoryHeapCount; ++heap) {
    const auto& [size_bytes, flags] = memory.memoryHeaps[heap];
    if ((flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) == 0 || size_bytes <= adapter.memory_bytes) continue;
    adapter.heap = heap;
    adapter.memory_bytes = size_bytes;
  }
  adapter.most_allocation_bytes =
      round_down(std::min(answers.version_11.maxMemoryAllocationSize, answers.buffers.maxBufferSize), kMiB);
  adapter.reports_budget = has_extension(answers.extensions, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  // The host's memory comes in whole pages, and no larger units.
  if (answers.imports.minImportedHostPointerAlignment <= static_cast<uint64_t>(::sysconf(_SC_PAGESIZE)))
    adapter.import_alignment_bytes = answers.imports.minImportedHostPointerAlignment;
  const bool is_amdgpu = answers.base.properties.vendorID == kAmd && !adapter.float_rules.is_metal;
  if (is_amdgpu) adapter.most_imported_bytes = kMostAmdImportedBytes;
  if (adapter.import_alignment_bytes > 0)
    adapter.best_access = adapter.shares_host_memory && !is_amdgpu ? HostAccess::kInPlace : HostAccess::kDirectCopies;
}

Adapter describe(const Instance& api, VkPhysicalDevice handle) {
  const Answers answers(api, handle);
  const VkPhysicalDeviceProperties& properties = answers.base.properties;
  Adapter adapter;
  adapter.handle = handle;
  adapter.name = properties.deviceName;
  adapter.driver = trimmed(fmt::format("{} {}", answers.version_12.driverName, answers.version_12.driverInfo));
  adapter.identity = answers.identity();
  adapter.card = std::bit_cast<CardId>(answers.version_11.deviceUUID);
  adapter.is_nvidia = properties.vendorID == kNvidia;
  adapter.is_software = properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  adapter.shares_host_memory = adapter.is_software || properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  adapter.lack = answers.find_lack();
  adapter.float_rules = {.is_metal = answers.version_12.driverID == VK_DRIVER_ID_MOLTENVK,
                         .has_fma = answers.fma.has_float32 != 0,
                         .keeps_subnormals = answers.version_12.shaderDenormPreserveFloat32 != 0};
  adapter.most_workgroups_in_x = properties.limits.maxComputeWorkGroupCount[0];
  adapter.has_many_registers = adapter.is_nvidia || properties.vendorID == kAmd;
  adapter.is_portability_subset = has_extension(answers.extensions, kPortabilitySubsetExtension);
  describe_memory(answers, adapter);
  return adapter;
}

}  // namespace

std::vector<Adapter> list_adapters(const Instance& instance) {
  const auto handles = list_of<VkPhysicalDevice>([&](uint32_t* count, VkPhysicalDevice* items) {
    if (instance.vkEnumeratePhysicalDevices(instance.handle, count, items) < 0) *count = 0;
  });
  if (handles.empty()) fail("Vulkan shows no GPU; check vulkaninfo, and that you may use /dev/dri");
  std::vector<Adapter> adapters;
  for (VkPhysicalDevice handle : handles) {
    adapters.push_back(describe(instance, handle));
    adapters.back().number = static_cast<int>(adapters.size() - 1);
  }
  return adapters;
}

}  // namespace millrace::vulkan

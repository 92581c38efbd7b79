#pragma once

#include "compute/vulkan/instance.h"
#include "compute/vulkan/search.h"
#include "compute/vulkan/spirv.h"

namespace millrace::vulkan {

// What a driver says of one GPU, as far as Millrace needs it.
struct Adapter : VulkanGpu {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  CardId card{};
  FloatRules float_rules;
  uint32_t heap = 0;  // The largest of its own.
  uint64_t most_allocation_bytes = 0;
  uint64_t import_alignment_bytes = 0;  // 0 if it cannot import the host's memory.
  uint64_t most_imported_bytes = UINT64_MAX;
  uint32_t most_workgroups_in_x = 0;
  bool has_many_registers = false;  // 256 for a thread, where others have 128.
  bool reports_budget = false;
  bool is_portability_subset = false;
};

// VK_KHR_shader_fma, which headers from before 2025 lack.
inline constexpr const char* kFmaExtension = "VK_KHR_shader_fma";
struct FmaFeatures {
  uint32_t structure_type = 1000579000;
  void* next = nullptr;
  VkBool32 has_float16 = VK_FALSE;
  VkBool32 has_float32 = VK_FALSE;
  VkBool32 has_float64 = VK_FALSE;
};

inline constexpr const char* kPortabilitySubsetExtension = "VK_KHR_portability_subset";

// In the loader's order. Throws an Error if there is none.
std::vector<Adapter> list_adapters(const Instance& instance);

}  // namespace millrace::vulkan

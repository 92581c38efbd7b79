// Which processors `--device` means.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/gpu_trials.h"

namespace millrace {

struct ChosenGpu {
  int number = 0;
  std::optional<HostAccess> vulkan_access;  // None for CUDA.
};

struct DeviceChoice {
  std::vector<ChosenGpu> gpus;  // The main one first.
  bool has_cpu = false;
  std::string reason;  // For the main processor, if the choice was left to Millrace.
};

// The names of a list such as cpu,cuda:1. Throws an Error for one that is unknown.
std::vector<std::string_view> parse_device_list(std::string_view list);

// For auto or a list. Throws an Error for a named GPU that cannot be used.
DeviceChoice choose_devices(std::string_view device, const Notice& notice, const Cancellation& cancellation);

using GpuTester = std::function<GpuTrial(const VulkanGpu&)>;

// Adds the Vulkan GPUs that help to those that CUDA has given.
void add_helpful_gpus(DeviceChoice& choice, std::vector<VulkanGpu> gpus, const GpuTester& test, const Notice& notice);

}  // namespace millrace

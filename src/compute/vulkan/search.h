#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/cancellation.h"
#include "compute/backend.h"

// All that the rest of the program knows of Vulkan. A build without it has these too, and finds no GPU.
namespace millrace {

// How weights get from the host's memory to a GPU, the most direct way first.
enum class HostAccess : uint8_t {
  kInPlace,       // Its kernels read them there.
  kDirectCopies,  // It copies them from there.
  kStagedCopies,  // Cores first copy them into memory of the driver's.
};

struct VulkanGpu {
  int number = 0;
  std::string name;
  std::string driver;
  uint64_t identity = 0;  // Changes with the card, the driver's release and Millrace's kernels.
  uint64_t memory_bytes = 0;
  bool is_nvidia = false;
  bool is_software = false;
  bool shares_host_memory = false;
  HostAccess best_access = HostAccess::kStagedCopies;
  std::string lack;  // What the kernels need and it has not, if anything: "64-bit integers".
};

struct VulkanSearch {
  std::vector<VulkanGpu> gpus;
  std::string reason;  // If there are none: "no Vulkan loader is installed".
  std::string remedy;
};

VulkanSearch find_vulkan_gpus();

// Takes a less direct access if the driver refuses that one.
std::unique_ptr<Backend> make_vulkan_backend(int number, HostAccess access,
                                             const Cancellation& cancellation = Cancellation::never());

}  // namespace millrace

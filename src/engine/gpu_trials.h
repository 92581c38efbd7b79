// The self-test of a Vulkan GPU, which is run once for each release of its driver.
#pragma once

#include "base/progress.h"
#include "compute/self_test.h"
#include "compute/vulkan/search.h"

namespace millrace {

struct GpuTrial {
  std::string fault;  // If it failed, as an Error's message: "the norm differs from the CPU's; update the driver".
  HostAccess access = HostAccess::kStagedCopies;  // The most direct one that works.
  std::vector<KernelVerdict> verdicts;

  double speed_over_cpu(std::string_view kernel) const;
  // A GPU that shares the CPU's memory may only match it in decoding, and still be worth much in a prompt.
  bool is_faster() const { return speed_over_cpu(kDecodingKernel) > 0.9 && speed_over_cpu(kPromptKernel) > 1; }
};

enum class Recall : uint8_t { kAnyResult, kOnlyAPass, kNothing };

using VulkanOpener = std::function<std::unique_ptr<Backend>(int number, HostAccess, const Cancellation&)>;

// Runs the test, with a notice, unless the state folder has a result that may be recalled.
GpuTrial try_vulkan_gpu(const VulkanGpu& gpu, Recall recall, const Notice& notice, const Cancellation& cancellation,
                        const VulkanOpener& open = make_vulkan_backend);

// "Vulkan GPU 0 (Apple M4)"
std::string name_of(const VulkanGpu& gpu);

}  // namespace millrace

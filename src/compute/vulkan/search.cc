#include "compute/vulkan/search.h"

#include "base/error.h"
#include "compute/vulkan/vulkan_backend.h"

namespace millrace {

VulkanSearch find_vulkan_gpus() {
  VulkanSearch search;
  try {
    const vulkan::Instance instance;
    for (const vulkan::Adapter& adapter : vulkan::list_adapters(instance)) search.gpus.push_back(adapter);
  } catch (const Error& error) {
    return {{}, cause_of(error.what()), remedy_of(error.what())};
  }
  return search;
}

std::unique_ptr<Backend> make_vulkan_backend(int number, HostAccess access, const Cancellation& cancellation) {
  const auto instance = std::make_shared<vulkan::Instance>();
  const std::vector<vulkan::Adapter> adapters = vulkan::list_adapters(*instance);
  if (number >= std::ssize(adapters)) fail("Vulkan GPU {} is gone; check its cable, or use --device cpu", number);
  return std::make_unique<vulkan::VulkanBackend>(std::make_shared<vulkan::Device>(instance, adapters[number]), access,
                                                 cancellation);
}

}  // namespace millrace

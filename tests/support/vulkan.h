#pragma once

#include <gtest/gtest.h>

#include "compute/vulkan/vulkan_backend.h"
#include "support/backends.h"

namespace millrace {

// Opens the tested GPU as one of another kind. A test may change what the driver says of it, and the driver's
// functions.
class OnVulkan {
 public:
  OnVulkan() : adapter(vulkan::list_adapters(*instance).at(tested_vulkan_gpu().value_or(0))) {}

  std::unique_ptr<Backend> open(HostAccess access, const Cancellation& cancellation = Cancellation::never()) const {
    return std::make_unique<vulkan::VulkanBackend>(std::make_shared<vulkan::Device>(instance, adapter), access,
                                                   cancellation);
  }

  std::shared_ptr<vulkan::Instance> instance = std::make_shared<vulkan::Instance>();
  vulkan::Adapter adapter;
};

}  // namespace millrace

// Without a GPU to test, the suite has no tests.
#define MILLRACE_TEST_ON_VULKAN(Suite)                                                                \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite);                                               \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(std::vector<int>(tested_vulkan_gpu() ? 1 : 0)), \
                           [](const auto&) { return "Vulkan"; })

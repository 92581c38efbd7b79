#include "base/error.h"
#include "compute/vulkan/search.h"

namespace millrace {

VulkanSearch find_vulkan_gpus() {
  return {{}, "this build has no Vulkan backend", "build again with scripts/build, which installs what that needs"};
}

std::unique_ptr<Backend> make_vulkan_backend(int /*number*/, HostAccess /*access*/,
                                             const Cancellation& /*cancellation*/) {
  fail("{}; use --device cpu", find_vulkan_gpus().reason);
}

}  // namespace millrace

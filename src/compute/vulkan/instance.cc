#include "compute/vulkan/instance.h"

#include <dlfcn.h>

#include <algorithm>

#include "base/error.h"

namespace millrace::vulkan {
namespace {

#ifdef __APPLE__
constexpr const char* kLoaderNames[] = {"libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib",
                                        "/usr/local/lib/libvulkan.1.dylib"};
constexpr std::string_view kInstallRemedy = "run brew install molten-vk vulkan-loader";
#else
constexpr const char* kLoaderNames[] = {"libvulkan.so.1"};
constexpr std::string_view kInstallRemedy =
    "install the Vulkan loader and its driver, such as Debian's mesa-vulkan-drivers";
#endif

// It stays loaded, since drivers leave threads and exit handlers behind.
PFN_vkGetInstanceProcAddr open_loader() {
  for (const char* name : kLoaderNames) {
    if (void* loader = ::dlopen(name, RTLD_NOW | RTLD_LOCAL))
      return reinterpret_cast<PFN_vkGetInstanceProcAddr>(::dlsym(loader, "vkGetInstanceProcAddr"));
  }
  return nullptr;
}

}  // namespace

Instance::Instance() {
  static const PFN_vkGetInstanceProcAddr find = open_loader();
  if (find == nullptr) fail("no Vulkan loader is installed; {}", kInstallRemedy);
  const auto list_extensions = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
      find(nullptr, "vkEnumerateInstanceExtensionProperties"));
  const auto extensions = list_of<VkExtensionProperties>(
      [&](uint32_t* count, VkExtensionProperties* items) { list_extensions(nullptr, count, items); });

  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "millrace", .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  // The loader hides MoltenVK without this.
  const char* portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
  if (has_extension(extensions, portability)) {
    info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
  }
  const VkResult result =
      reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"))(&info, nullptr, &handle);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) fail("Vulkan has no driver; {}", kInstallRemedy);
  if (result != VK_SUCCESS) fail("Vulkan did not start (error {}); check vulkaninfo", static_cast<int>(result));
#define MILLRACE_FIND_FUNCTION(name) name = reinterpret_cast<PFN_##name>(find(handle, #name));
  MILLRACE_VULKAN_FUNCTIONS(MILLRACE_FIND_FUNCTION)
#undef MILLRACE_FIND_FUNCTION
  if (vkWaitSemaphores == nullptr) {
    vkDestroyInstance(handle, nullptr);
    fail("the Vulkan loader is older than 1.2; update it");
  }
}

void check(VkResult result, std::string_view action) {
  if (result == VK_SUCCESS) return;
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY) {
    fail(
        "the GPU failed to {}: out of memory; close other programs, lower --gpu-memory and --memory, or use --device "
        "cpu",
        action);
  }
  if (result == VK_ERROR_DEVICE_LOST) {
    fail(
        "the GPU failed to {}: the device was lost, as after a reset of its driver or a lack of memory; start again "
        "with a lower --memory, or use --device cpu",
        action);
  }
  fail("the GPU failed to {}: Vulkan error {}; update its driver, or use --device cpu", action,
       static_cast<int>(result));
}

bool has_extension(const std::vector<VkExtensionProperties>& extensions, std::string_view name) {
  return std::ranges::any_of(extensions, [&](const auto& extension) { return extension.extensionName == name; });
}

}  // namespace millrace::vulkan

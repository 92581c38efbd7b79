#include "compute/vulkan/shaders.h"

#include "base/checksum.h"

namespace millrace::vulkan {

const std::map<std::string_view, std::span<const uint32_t>>& shaders() {
  static const auto by_name = [] {
    std::map<std::string_view, std::span<const uint32_t>> compiled;
#include "shaders.inc"
    return compiled;
  }();
  return by_name;
}

uint64_t checksum_of_shaders() {
  uint64_t sum = 0;
  for (const auto& [name, words] : shaders()) sum += checksum_of(std::as_bytes(words));
  return sum;
}

}  // namespace millrace::vulkan

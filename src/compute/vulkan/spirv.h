#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace millrace::vulkan {

// What a driver must be told so that it computes floats as they are written.
struct FloatRules {
  bool is_metal = false;
  bool has_fma = false;  // An instruction that promises to fuse, which GLSL's fma does not.
  bool keeps_subnormals = false;
};

// Adds those rules to a compiled kernel. GLSL cannot state them.
std::vector<uint32_t> apply_float_rules(std::span<const uint32_t> spirv, const FloatRules& rules);

}  // namespace millrace::vulkan

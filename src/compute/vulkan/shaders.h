// The files of the folder kernels, compiled to SPIR-V.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>

namespace millrace::vulkan {

// By the file's name, without its ending.
const std::map<std::string_view, std::span<const uint32_t>>& shaders();

uint64_t checksum_of_shaders();

}  // namespace millrace::vulkan

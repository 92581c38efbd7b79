// A test of a GPU that Millrace may never have met: each kernel's bits and speed beside the CPU's.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "compute/backend.h"

namespace millrace {

struct KernelVerdict {
  std::string kernel;  // "the packed product of 1 row"
  bool has_same_bits = false;
  double speed_over_cpu = 0;
};

// Nearly all of a token's time goes to kernels like the first, and of a prompt's to kernels like the second.
inline constexpr std::string_view kDecodingKernel = "the packed product of 1 row";
inline constexpr std::string_view kPromptKernel = "the packed product of 96 rows";

// Ends with the first whose bits differ. `is_brief` is for a software driver, whose speed nobody needs to know well.
std::vector<KernelVerdict> compare_kernels(Backend& gpu, Backend& cpu, bool is_brief);

// Whether the GPU gets what the host has just written to memory that it has pinned, by operations or by its Link.
bool sees_host_memory(Backend& gpu);

}  // namespace millrace

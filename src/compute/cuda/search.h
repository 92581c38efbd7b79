#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/cancellation.h"
#include "compute/backend.h"

// All that the rest of the program knows of CUDA. A build without it has these too, and finds no GPU.
namespace millrace {

struct GpuSearch {
  std::optional<int> ordinal;
  std::string reason;  // Why that GPU, or why none: "no NVIDIA driver is loaded".
  std::string remedy;  // If none.
  // One line for each GPU that failed its trial, as an Error's.
  std::vector<std::string> failures;
};

// The GPU with the most memory that passes a trial of the kernels, or the one that is wanted if it does. Ask before
// filling a GPU's memory, since the trial needs some.
GpuSearch find_gpu(std::optional<int> wanted = std::nullopt);

// Usable or not.
int count_gpus();

std::unique_ptr<Backend> make_cuda_backend(int ordinal, const Cancellation& cancellation = Cancellation::never());

}  // namespace millrace

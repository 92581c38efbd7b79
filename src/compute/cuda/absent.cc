#include "base/error.h"
#include "compute/cuda/search.h"

namespace millrace {

GpuSearch find_gpu(std::optional<int> /*wanted*/) {
  return {std::nullopt, "this build has no CUDA backend", "build again with CUDA 12 or later installed"};
}

int count_gpus() { return 0; }

std::unique_ptr<Backend> make_cuda_backend(int /*ordinal*/, const Cancellation& /*cancellation*/) {
  fail("{}; use --device cpu", find_gpu().reason);
}

}  // namespace millrace

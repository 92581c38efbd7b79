#pragma once

#include <functional>

#include "base/random.h"
#include "compute/cuda/cuda_backend.h"

namespace millrace {

// A GPU, random operands on it, and a way to time it.
class GpuBench {
 public:
  // Does some work, and returns how many times.
  using Work = std::function<size_t()>;

  GpuBench();

  cuda::CudaBackend& backend() { return backend_; }

  // These last until clear().
  std::byte* place(std::span<const std::byte> bytes);
  Rows random_rows(size_t count, size_t width);
  // Enough copies that no cache holds any by the time it is next used.
  std::vector<Matrix> place_copies(WeightFormat format, size_t rows, size_t columns, std::span<const std::byte> bytes);
  void clear() { buffers_.clear(); }

  std::vector<float> download(Rows dense);
  // Bell-shaped, as trained weights are, so that a pack has patches.
  std::vector<std::byte> random_bf16(size_t count);
  // The codes, then their scales.
  std::vector<std::byte> random_mxfp4(size_t count);

  // For one time of each work: the median of several interleaved rounds, launches included.
  std::vector<double> time_seconds(const std::vector<Work>& works);

 private:
  cuda::CudaBackend backend_;
  Random random_{1};
  std::vector<std::unique_ptr<Buffer>> buffers_;
};

void report_gpu_product_targets(GpuBench& bench);
// The other operations of a layer, which have no targets of their own.
void report_gpu_operations(GpuBench& bench);

}  // namespace millrace

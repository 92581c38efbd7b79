// What the benchmarks of GPUs' kernels share.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/random.h"
#include "compute/backend.h"

namespace millrace {

inline constexpr size_t kExpertsPerToken = 16;

// Queues some work on a backend, and returns how many times it did it.
struct GpuWork {
  Backend* backend;
  std::function<size_t()> queue;
};

// How long each work takes once, launches included: the median of rounds in which the works alternate.
std::vector<double> time_seconds(const std::vector<GpuWork>& works);

// Random operands on a GPU. They last until clear(), and are the same on any backend.
class GpuBench {
 public:
  explicit GpuBench(Backend& backend) : backend_(backend) {}

  Backend& backend() { return backend_; }
  void clear() { buffers_.clear(); }

  std::byte* place(std::span<const std::byte> bytes);
  Rows random_rows(size_t count, size_t width);
  // Enough copies that no cache holds any by the time it is next used.
  std::vector<Matrix> place_copies(WeightFormat format, size_t rows, size_t columns, std::span<const std::byte> bytes);
  std::vector<float> download(Rows dense);

  // Bell-shaped, as trained weights are, so that a pack has patches.
  std::vector<std::byte> random_bf16(size_t count);
  // The codes, then their scales.
  std::vector<std::byte> random_mxfp4(size_t count);

  // Each matrix in turn.
  GpuWork products(std::span<const Matrix> matrices, Rows input, Rows output);
  // A token's experts in one call, as often as there are matrices for. `output` has the rows of all of them.
  GpuWork experts(std::span<const Matrix> matrices, Rows input, Rows output);

 private:
  Backend& backend_;
  Random random_{1};
  std::vector<std::unique_ptr<Buffer>> buffers_;
};

// A layer's other operations at the released widths.
struct LayerOperation {
  std::string name;
  std::function<GpuWork(GpuBench&)> prepare;
};
std::vector<LayerOperation> layer_operations();

// The CUDA GPU with the most memory. Throws an Error if there is none.
int usable_cuda_gpu();

}  // namespace millrace

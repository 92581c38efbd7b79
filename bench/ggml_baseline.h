#pragma once

#include <memory>
#include <span>

#include "compute/operands.h"

namespace millrace {

// The same products in ggml. It has its own copy of the weights, in its ordinary layouts and not its repacked ones.
class Baseline {
 public:
  virtual ~Baseline() = default;
  // Multiplies every matrix by `input`, leaves the last one's result in `output`, and returns the seconds it took.
  virtual double run(Rows input, Rows output) = 0;
};

// Either is null unless scripts/build-ggml has built it. On the GPU, each product waits for the one before.
#ifdef MILLRACE_HAS_GGML_VULKAN
std::unique_ptr<Baseline> make_ggml_vulkan_baseline(std::span<const Matrix> matrices);
#else
inline std::unique_ptr<Baseline> make_ggml_vulkan_baseline(std::span<const Matrix> /*matrices*/) { return nullptr; }
#endif
#ifdef MILLRACE_HAS_GGML
std::unique_ptr<Baseline> make_ggml_baseline(std::span<const Matrix> matrices, size_t threads);
#else
inline std::unique_ptr<Baseline> make_ggml_baseline(std::span<const Matrix> /*matrices*/, size_t /*threads*/) {
  return nullptr;
}
#endif

}  // namespace millrace

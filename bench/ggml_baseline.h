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

#ifdef MILLRACE_HAS_GGML
std::unique_ptr<Baseline> make_ggml_baseline(std::span<const Matrix> matrices, size_t threads);
#else
inline std::unique_ptr<Baseline> make_ggml_baseline(std::span<const Matrix> /*matrices*/, size_t /*threads*/) {
  return nullptr;
}
#endif

}  // namespace millrace

#pragma once

#include "base/error.h"
#include "base/units.h"
#include "compute/backend.h"
#include "model/wide_matrices.h"

namespace millrace {

// Hands out a pass's activations from one buffer, like a stack: pass it by value, and whatever the callee takes is free
// again when it returns.
class Workspace {
 public:
  // The most that take() may skip to keep rows aligned.
  static constexpr size_t kAlignmentFloats = 64;

  Workspace(void* address, size_t floats) : next_(static_cast<float*>(address)), floats_left_(floats) {}

  Rows take(size_t count, size_t width) {
    const size_t floats = round_up(count * width, kAlignmentFloats);
    require(floats <= floats_left_, "the workspace holds a pass");
    const Rows rows = Rows::dense(next_, count, width);
    next_ += floats;
    floats_left_ -= floats;
    return rows;
  }

 private:
  float* next_;
  size_t floats_left_;
};

// Multiplies into rows taken from the workspace.
inline Rows project(Backend& backend, const Matrix& weights, Rows input, Workspace& workspace) {
  const Rows output = workspace.take(input.count, weights.rows);
  backend.multiply(weights, input, output);
  return output;
}

// The same for a matrix that knows its backend.
inline Rows project(Backend& /*backend*/, const WideMatrix& weights, Rows input, Workspace& workspace) {
  const Rows output = workspace.take(input.count, weights.rows);
  weights.multiply(input, output);
  return output;
}

}  // namespace millrace

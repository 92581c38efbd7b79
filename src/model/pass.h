// What one pass is given, what it reports, and the buffers that it works in.
#pragma once

#include <functional>
#include <span>

#include "base/error.h"
#include "base/token.h"
#include "base/units.h"
#include "compute/backend.h"
#include "compute/executor/wide_matrices.h"
#include "model/sequence.h"

namespace millrace {

// KDA's state at a length that a pass goes beyond. Ending the pass there instead would read the experts once more.
struct StateCapture {
  size_t length = 0;
  std::vector<std::byte> kda_states;
};

// What takes the place of the embeddings of some consecutive tokens, as an image's rows do.
struct GivenRows {
  size_t first_token = 0;  // Among the sequence's in this pass.
  Rows rows;
};

// One sequence's rows in a pass. A pass's rows are those of all its sequences, one after another.
struct SequenceRows {
  Sequence* sequence = nullptr;
  std::span<const TokenId> tokens;
  size_t logit_rows = 1;             // Logits are made for this many of the last rows.
  size_t provisional_rows = 0;       // This many of the last rows await Sequence::keep_provisional().
  std::span<StateCapture> captures;  // Ascending, and strictly within the committed rows.

  std::vector<GivenRows> given;

  size_t committed_rows() const { return tokens.size() - provisional_rows; }
};

struct LayerReport {
  size_t layer = 0;
  Rows running_sum;               // In the backend's memory.
  std::span<const Route> routes;  // An equal number for each row. None in a dense layer.
  // With a backend that queues its work, these cover only the time that the host spent.
  double start_seconds = 0;  // By now_seconds().
  double attention_seconds = 0;
  double feed_forward_seconds = 0;  // Includes the wait.
  double read_wait_seconds = 0;
};

// Gets a pass's results, on the calling thread. Whatever it is shown is valid only during the call.
class PassObserver {
 public:
  virtual ~PassObserver() = default;
  virtual void on_layer(const LayerReport& /*report*/) {}
  // In the order of the rows. The logits are finite, and predict the token after `position`.
  virtual void on_logits(size_t part, size_t position, std::span<const float> logits) = 0;
};

// For benchmarks, since random weights route without locality: the routers still run, but these name the experts.
struct RouteInjection {
  using Source = std::function<std::vector<uint32_t>(size_t layer, size_t position)>;

  Source routes;               // Ascending.
  Source predictions;          // The surest first.
  size_t sequence_stride = 0;  // Each further share of a pass asks for positions this much further on.
};

// What the branches of one layer work with.
struct LayerContext {
  const ModelConfig& config;
  Backend& backend;
  const RouteInjection& injection;
  std::span<const SequenceRows> parts;
  size_t layer = 0;
};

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

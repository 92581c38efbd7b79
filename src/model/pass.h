#pragma once

#include <functional>
#include <span>

#include "base/token.h"
#include "compute/backend.h"
#include "model/sequence.h"

namespace millrace {

// KDA's state at a length that a pass goes beyond. Ending the pass there instead would read the experts once more.
struct StateCapture {
  size_t length = 0;
  std::vector<std::byte> kda_states;
};

// One sequence's share of a pass. The pass's rows are the shares' tokens, one share after another.
struct SequenceRows {
  Sequence* sequence = nullptr;
  std::span<const TokenId> tokens;
  size_t logit_rows = 1;             // Logits are made for this many of the last rows.
  size_t provisional_rows = 0;       // This many of the last rows await Sequence::keep_provisional().
  std::span<StateCapture> captures;  // Ascending, and strictly within the committed rows.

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

}  // namespace millrace

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "storage/checkpoint/config.h"

namespace millrace {

struct Guess {
  uint32_t expert = 0;
  double chance = 0;  // That the layer will need it.
};

// Learns how far each layer's early routing can be trusted, rank by rank. Layers differ: at the start of a residual
// block it is nearly worthless. Routes and predictions are experts_per_token experts for each row.
class ReadAheadAdvisor {
 public:
  explicit ReadAheadAdvisor(const ModelConfig& config);

  // The predicted experts, likeliest first. Within a row, `predicted` has the surest first.
  std::vector<Guess> advise(size_t layer, std::span<const uint32_t> predicted);
  // Scores the last prediction, at every rank whether it was read or not, if it was for this layer.
  void learn(size_t layer, std::span<const uint32_t> chosen);

 private:
  size_t experts_;
  size_t ranks_;
  std::vector<double> precision_;  // [layer][rank]
  std::vector<double> evidence_;   // [layer]: how many rows those figures rest on.
  std::optional<size_t> predicted_layer_;
  std::vector<uint32_t> predicted_;
};

}  // namespace millrace

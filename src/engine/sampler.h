#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/token.h"

namespace millrace {

// The filters apply in this order, each to what the one before left.
struct SamplingOptions {
  double temperature = 0;  // 0 takes the likeliest token, the lowest id on a tie.
  size_t top_k = 0;        // 0 keeps all.
  double top_p = 1;
  double min_p = 0;
  uint64_t seed = 0;
};

// OpenAI's penalties, which count the reply's tokens alone, and its bias.
struct LogitAdjustments {
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::pair<TokenId, float>> biases;

  bool is_none() const { return presence_penalty == 0 && frequency_penalty == 0 && biases.empty(); }
  std::vector<float> apply(std::span<const float> logits, std::span<const TokenId> reply) const;
};

// The token for `position`. It is a function of its arguments alone, so drafts, batching and restored prefixes cannot
// change sampled text.
TokenId sample_token(std::span<const float> logits, const SamplingOptions& options, size_t position);

}  // namespace millrace

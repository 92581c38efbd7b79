#pragma once

#include "storage/checkpoint/config.h"

namespace millrace {

// A block's rows. The checkpoint does not record this.
inline constexpr size_t kDsparkRows = 7;

struct YarnConfig {
  double theta = 0;
  double factor = 1;
  size_t original_positions = 0;
  double fast_turns = 0;   // beta_fast
  double slow_turns = 0;   // beta_slow
  double scale_slope = 0;  // mscale_all_dim

  // Radians a position, for each pair of a rotated vector of this width.
  std::vector<double> frequencies(size_t width) const;
  double score_factor() const;
};

struct DsparkConfig {
  size_t hidden_width = 0;
  size_t vocab_size = 0;
  size_t inner_width = 0;
  size_t layers = 0;
  MlaConfig mla;
  float norm_epsilon = 0;
  YarnConfig yarn;
  std::vector<size_t> tapped_layers;  // K3's, ascending.
  TokenId mask_token = 0;
  size_t markov_rank = 0;

  size_t entry_width() const { return mla.latent_width + mla.shared_key_width; }
  // Of the matrices that are loaded.
  uint64_t weight_bytes() const;
};

// Refuses a drafter of another architecture, or for another model than `target`.
DsparkConfig read_dspark_config(const std::filesystem::path& folder, const ModelConfig& target);

// The released drafter's proportions, at the sizes of `target`.
DsparkConfig dspark_config_for(const ModelConfig& target);

}  // namespace millrace

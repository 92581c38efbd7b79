// The two architectures of DSpark, K3's and K3.1's.
#pragma once

#include "storage/checkpoint/config.h"

namespace millrace {

// A block's rows, in both released drafters. K3's checkpoint does not record this.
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

// Causal attention over the last positions, in which groups of heads share their keys.
struct WindowConfig {
  size_t heads = 0;
  size_t key_heads = 0;
  size_t head_width = 0;
  size_t positions = 0;  // With the row's own.
  double theta = 0;
};

struct DsparkConfig {
  size_t hidden_width = 0;
  size_t vocab_size = 0;
  size_t inner_width = 0;
  size_t layers = 0;
  MlaConfig mla;
  float norm_epsilon = 0;
  YarnConfig yarn;
  std::vector<size_t> tapped_layers;  // The model's, ascending.
  TokenId mask_token = 0;
  size_t markov_rank = 0;
  size_t block_rows = kDsparkRows;
  std::optional<WindowConfig> window;  // K3.1's drafter has this in place of `mla` and `yarn`.

  // What one layer caches of a position.
  size_t entry_width() const {
    return window ? 2 * window->key_heads * window->head_width : mla.latent_width + mla.shared_key_width;
  }
  // Of the matrices that are loaded.
  uint64_t weight_bytes() const;
};

// Refuses a drafter of another architecture, or for another model than `target`.
DsparkConfig read_dspark_config(const std::filesystem::path& folder, const ModelConfig& target);

// The released drafter's proportions, at the sizes of `target`.
DsparkConfig dspark_config_for(const ModelConfig& target);

}  // namespace millrace

// DSpark, the drafter that reads K3's own hidden states.
#pragma once

#include "engine/drafts/dense_layers.h"
#include "engine/drafts/drafter.h"
#include "model/model.h"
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

// Drafts a block of tokens from K3's hidden states, with K3's embedding and head. Its cache is further layers of each
// Sequence, so whatever rewinds or saves a sequence does the same to it.
class Dspark final : public Drafter {
 public:
  // Before the model has made any sequence.
  Dspark(DsparkConfig config, Model& model, Backend& backend, const TensorReader& read, const LoadedBytes& on_loaded);

  // What it takes of the backend's memory, beside its cache and a row of K3's width for each row of a pass.
  static uint64_t fixed_bytes(const DsparkConfig& config);

  std::string name() const override { return "dspark"; }
  size_t reach(const DraftQuery& query) const override { return std::min(query.most_tokens, kDsparkRows); }
  Proposal propose(const DraftQuery& query) override;
  void follow(std::span<const SequenceRows> parts, const LayerReport& report) override;

 private:
  struct DraftLayer {
    const float* input_norm = nullptr;
    Matrix query_down;
    const float* query_norm = nullptr;
    Matrix query_up;
    Matrix entry;
    const float* latent_norm = nullptr;
    AttentionWeights attention;
    Matrix output;
    SiluBranch feed_forward;
  };

  DraftLayer load_layer(const std::string& prefix);
  Workspace workspace() const { return {workspace_->address(), workspace_->size_bytes() / sizeof(float)}; }
  void cache_context(Sequence& sequence, size_t first_position, Rows context);
  void cache_entries(size_t layer, Sequence& sequence, size_t first_position, Rows input, Rows members,
                     Workspace workspace);
  void attend(size_t layer, Sequence& sequence, Rows block, Rows members, Workspace workspace);
  Proposal read_heads(const DraftQuery& query, Rows block, Workspace workspace);

  DsparkConfig config_;
  Model& model_;
  Backend& backend_;
  DraftWeights weights_;
  std::vector<double> frequencies_;
  std::vector<Matrix> context_parts_;  // One for each tap.
  const float* context_norm_;
  std::vector<DraftLayer> layers_;
  const float* final_norm_;
  Matrix markov_up_;
  std::vector<float> confidence_weights_;
  float confidence_bias_;

  std::unique_ptr<Buffer> workspace_;
  std::unique_ptr<Buffer> context_;  // The sum over the taps so far, for each row of the pass.
  size_t first_cache_layer_ = 0;
};

}  // namespace millrace

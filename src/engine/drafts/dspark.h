// DSpark, the drafter that reads the model's own hidden states.
#pragma once

#include "engine/drafts/drafter.h"
#include "engine/drafts/dspark_attention.h"

namespace millrace {

// Drafts a block of tokens from the model's hidden states, with the model's embedding and head.
class Dspark final : public Drafter {
 public:
  // Before the model has made any sequence.
  Dspark(DsparkConfig config, Model& model, Backend& backend, const TensorReader& read, const LoadedBytes& on_loaded);

  // What it takes of the backend's memory, beside its cache and a row of the model's width for each row of a pass.
  static uint64_t fixed_bytes(const DsparkConfig& config);

  std::string name() const override { return "dspark"; }
  size_t reach(const DraftQuery& query) const override;
  Proposal propose(const DraftQuery& query) override;
  void follow(std::span<const SequenceRows> parts, const LayerReport& report) override;

 private:
  struct DraftLayer {
    const float* input_norm = nullptr;
    SiluBranch feed_forward;
  };

  Workspace workspace() const { return {workspace_->address(), workspace_->size_bytes() / sizeof(float)}; }
  Proposal read_heads(const DraftQuery& query, Rows block, Workspace workspace);

  DsparkConfig config_;
  Model& model_;
  Backend& backend_;
  DraftWeights weights_;
  std::vector<Matrix> context_parts_;  // One for each tap.
  const float* context_norm_;
  std::unique_ptr<DsparkAttention> attention_;
  std::vector<DraftLayer> layers_;
  const float* final_norm_;
  Matrix markov_up_;
  std::vector<float> confidence_weights_;
  float confidence_bias_;

  std::unique_ptr<Buffer> workspace_;
  std::unique_ptr<Buffer> context_;  // The sum over the taps so far, for each row of the pass.
};

}  // namespace millrace

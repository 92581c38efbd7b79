// The part in which DSpark's two architectures differ: what they cache of the context, and how a block attends to it.
#pragma once

#include "engine/drafts/dense_layers.h"
#include "engine/drafts/dspark_config.h"
#include "model/model.h"

namespace millrace {

// The cache is part of each Sequence, so whatever rewinds or saves a sequence does the same to it.
class DsparkAttention {
 public:
  // What its operations take from the workspace, for each row and beside that.
  struct Needs {
    size_t floats_per_context_row = 0;
    size_t floats_per_block_row = 0;
    size_t floats_beside_block = 0;
  };

  virtual ~DsparkAttention() = default;

  // Before the model has made any sequence.
  virtual void add_cache_to(Model& model) = 0;
  virtual void cache_context(Sequence& sequence, size_t first_position, Rows context, Workspace workspace) = 0;
  // Adds the branch to the block, whose rows follow the sequence. `input` is their norm.
  virtual void attend(size_t layer, Sequence& sequence, Rows input, Rows block, Workspace workspace) = 0;
};

// K3's drafter. Everything that these two are given must outlive them.
std::unique_ptr<DsparkAttention> load_latent_attention(const DsparkConfig& config, Backend& backend,
                                                       DraftWeights& weights);
DsparkAttention::Needs latent_attention_needs(const DsparkConfig& config);

// K3.1's.
std::unique_ptr<DsparkAttention> load_windowed_attention(const DsparkConfig& config, Backend& backend,
                                                         DraftWeights& weights);
DsparkAttention::Needs windowed_attention_needs(const DsparkConfig& config);
RecentShape recent_shape_of(const DsparkConfig& config);

}  // namespace millrace

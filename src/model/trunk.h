#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "base/progress.h"
#include "compute/backend.h"
#include "compute/executor/executor.h"
#include "storage/checkpoint/catalogue.h"

// Every weight but the routed experts and the embedding table, for a backend. Matrices stay in their stored form;
// vectors are widened to float32.
namespace millrace {

struct GluBranch {
  WideMatrix gate;
  WideMatrix up;
  WideMatrix down;
};

struct KdaBranch {
  WideMatrix query;
  WideMatrix key;
  WideMatrix value;
  Matrix decay_down;
  Matrix decay_up;
  Matrix update_rate;
  KdaWeights recurrence;
  const float* head_norm = nullptr;
  WideMatrix output_gate;
  WideMatrix output;
};

struct Indexer {
  Matrix query_up;  // From the MLA's own latent.
  Matrix head_weights;
  Matrix key;
  Matrix centring;  // It subtracts a vector's mean, which makes the RMS norm that follows a layer norm.
  const float* key_norm = nullptr;
  const float* key_bias = nullptr;
  size_t key_cache = 0;  // The layer of a Sequence that has the keys.
};

struct MlaBranch {
  WideMatrix query_down;
  const float* query_norm = nullptr;
  WideMatrix query_up;
  Matrix entry;  // To a position's [latent | shared key].
  const float* latent_norm = nullptr;
  AttentionWeights attention;
  WideMatrix output_gate;
  WideMatrix output;
  std::optional<Indexer> indexer;
};

struct MoeBranch {
  Matrix router;
  RouterWeights routing;
  WideMatrix latent_down;
  const float* latent_norm = nullptr;
  WideMatrix latent_up;
  GluBranch shared;
};

// Makes a branch's input: mixes the residuals, then normalizes.
struct BranchInput {
  const float* mix_query = nullptr;  // res_proj * res_norm
  const float* norm = nullptr;
};

struct Layer {
  BranchInput attention_input;
  std::variant<KdaBranch, MlaBranch> attention;
  BranchInput feed_forward_input;
  std::variant<GluBranch, MoeBranch> feed_forward;
};

struct Trunk {
  std::vector<Layer> layers;
  BranchInput head_input;
  WideMatrix head;
  std::unique_ptr<Buffer> centring;
};

Trunk load_trunk(const ModelConfig& config, Executor& executor, const ByteProgress& progress);

}  // namespace millrace

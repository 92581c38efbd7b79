#pragma once

#include <memory>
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

struct MlaBranch {
  WideMatrix query_down;
  const float* query_norm = nullptr;
  WideMatrix query_up;
  Matrix entry;  // To a position's [latent | shared key].
  const float* latent_norm = nullptr;
  AttentionWeights attention;
  WideMatrix output_gate;
  WideMatrix output;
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
};

Trunk load_trunk(const ModelConfig& config, Executor& executor, const ByteProgress& progress);

}  // namespace millrace

#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "backend/backend.h"
#include "base/progress.h"
#include "checkpoint/catalogue.h"
#include "storage/range_reader.h"

// Every weight but the routed experts and the embedding table, in a backend's memory. Matrices stay as shipped;
// vectors are widened to float32.
namespace millrace {

struct GluBranch {
  Matrix gate;
  Matrix up;
  Matrix down;
};

struct KdaBranch {
  Matrix query;
  Matrix key;
  Matrix value;
  Matrix decay_down;
  Matrix decay_up;
  Matrix update_rate;
  KdaWeights recurrence;
  const float* head_norm = nullptr;
  Matrix output_gate;
  Matrix output;
};

struct MlaBranch {
  Matrix query_down;
  const float* query_norm = nullptr;
  Matrix query_up;
  Matrix entry;  // To a position's [latent | shared key].
  const float* latent_norm = nullptr;
  AttentionWeights attention;
  Matrix output_gate;
  Matrix output;
};

struct MoeBranch {
  Matrix router;
  RouterWeights routing;
  Matrix latent_down;
  const float* latent_norm = nullptr;
  Matrix latent_up;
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
  Matrix head;
  std::vector<std::unique_ptr<Buffer>> buffers;
};

// The memory that load_trunk() takes.
uint64_t trunk_bytes(const Catalogue& catalogue);

Trunk load_trunk(const ModelConfig& config, const Catalogue& catalogue, RangeReader& reader, Backend& backend,
                 const ByteProgress& progress);

}  // namespace millrace

#pragma once

#include "engine/drafts/draft_weights.h"
#include "model/workspace.h"

// What DSpark and Qwen3 have in common.
namespace millrace {

// A normalized, SiLU-gated feed-forward branch.
struct SiluBranch {
  const float* norm = nullptr;
  Matrix gate;
  Matrix up;
  Matrix down;

  // `layer` is the names' beginning, such as "layers.0.".
  static SiluBranch load(DraftWeights& weights, const std::string& layer, size_t hidden_width, size_t inner_width);
  void add_to(Backend& backend, Rows residual, float epsilon, Workspace workspace) const;
};

// What Backend::rotate() takes for consecutive positions. Pair i turns by frequencies[i] a position.
Rows upload_turns(Backend& backend, std::span<const double> frequencies, size_t first_position, size_t positions,
                  Workspace& workspace);

// With what aligning its parts can cost.
uint64_t draft_workspace_bytes(size_t rows, size_t floats_per_row);

std::vector<float> download_row(Backend& backend, Rows rows, size_t row);
// Throws an Error unless they are finite.
void check_draft_logits(std::span<const float> logits);

}  // namespace millrace

#pragma once

#include "model/pass.h"
#include "model/workspace.h"

// A layer's attention branch. Each kind also advances the sequences' state for that layer.
namespace millrace {

void run_attention(const LayerContext& context, const KdaBranch& weights, Rows input, Rows output, Workspace workspace);
void run_attention(const LayerContext& context, const MlaBranch& weights, Rows input, Rows output, Workspace workspace);

// The most that either takes from the workspace.
size_t attention_floats_per_row(const ModelConfig& config);

}  // namespace millrace

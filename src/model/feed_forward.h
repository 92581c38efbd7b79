#pragma once

#include "model/expert_supply.h"
#include "model/pass.h"
#include "model/workspace.h"

// A layer's feed-forward branch: dense, or a mixture of streamed experts.
namespace millrace {

void run_glu(const LayerContext& context, const GluBranch& weights, Rows input, Rows output, Workspace workspace);

// `experts` must already have been asked for those that the routes name.
void run_moe(const LayerContext& context, const MoeBranch& weights, std::span<const Route> routes,
             ExpertSupply& experts, Rows input, Rows output, Workspace workspace);

// The most that either takes from the workspace.
size_t feed_forward_floats_per_row(const ModelConfig& config);

}  // namespace millrace

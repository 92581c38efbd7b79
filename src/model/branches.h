// The two halves of a layer, attention and the feed-forward network, and the choice of experts.
#pragma once

#include <vector>

#include "model/pass.h"

namespace millrace {

// The attention branch. Each kind also advances the sequences' state for that layer.

void run_attention(const LayerContext& context, const KdaBranch& weights, Rows input, Rows output, Workspace workspace);
void run_attention(const LayerContext& context, const MlaBranch& weights, Rows input, Rows output, Workspace workspace);

// Appends each row's entry to a cache of its sequence, and returns what each row may then see.
std::vector<AttentionContext> cache_entries(const LayerContext& context, size_t cache_layer, Rows entries);

// The most that either takes from the workspace.
size_t attention_floats_per_row(const ModelConfig& config);

// The feed-forward branch: dense, or a mixture of streamed experts.

void run_glu(const LayerContext& context, const GluBranch& weights, Rows input, Rows output, Workspace workspace);

// All of a mixture that needs no routed expert: `output` gets the shared expert's, and `latent` the others' input.
void start_moe(const LayerContext& context, const MoeBranch& weights, Rows input, Rows latent, Rows output,
               Workspace workspace);

// Adds the routed experts to `output`. The routes are those of Executor::start_experts().
void finish_moe(const LayerContext& context, const MoeBranch& weights, std::span<const Route> routes,
                Executor& executor, Rows latent, Rows output, Workspace workspace);

// The most that either branch takes from the workspace, with `latent`.
size_t feed_forward_floats_per_row(const ModelConfig& config);

// Routing. Both functions give experts_per_token experts for each row.

// Each row's are ascending. `meanwhile` is as for Backend::route_beside(), and may use the same workspace.
std::vector<Route> choose_experts(const LayerContext& context, const MoeBranch& weights, Rows input,
                                  Workspace workspace, const std::function<void()>& meanwhile);

// From an estimate of the layer's input. Each row's surest comes first.
std::vector<uint32_t> predict_experts(const LayerContext& context, const MoeBranch& weights, Rows early_input,
                                      Workspace workspace, const std::function<void()>& meanwhile);

}  // namespace millrace

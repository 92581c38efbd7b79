#pragma once

#include <vector>

#include "model/pass.h"

// Which experts a pass's rows take, or are likely to. Both give experts_per_token experts for each row.
namespace millrace {

// Each row's are ascending. `meanwhile` is as for Backend::route_beside(), and may use the same workspace.
std::vector<Route> choose_experts(const LayerContext& context, const MoeBranch& weights, Rows input,
                                  Workspace workspace, const std::function<void()>& meanwhile);

// From an estimate of the layer's input. Each row's surest comes first.
std::vector<uint32_t> predict_experts(const LayerContext& context, const MoeBranch& weights, Rows early_input,
                                      Workspace workspace);

}  // namespace millrace

// K3.1's MLA: an indexer scores the earlier positions, and all heads attend to the best of them.
#pragma once

#include "model/pass.h"

namespace millrace {

// Caches the rows' index keys, and then does as Backend::attend(). `input` and `query_latent` are the MLA's own.
void attend_sparsely(const LayerContext& context, const MlaBranch& weights, Rows input, Rows query_latent, Rows queries,
                     std::span<const AttentionContext> entries, Rows heads, Workspace workspace);

// What that takes from the workspace for each row, and beside that in a pass of so many rows. Both are 0 for K3.
size_t indexer_floats_per_row(const ModelConfig& config);
size_t selection_floats(const ModelConfig& config, size_t rows);

}  // namespace millrace

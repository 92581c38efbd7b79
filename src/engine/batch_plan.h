// How many replies of a batch run at once.
#pragma once

#include "engine/memory_plan.h"

namespace millrace {

// A pass of this many rows reads nearly every expert. More would only finish their replies later.
inline constexpr size_t kMostBatchSequences = 256;

// What a batch could run now.
struct BatchDemand {
  size_t replies = kMostBatchSequences;
  size_t positions = 1;    // Of the average context.
  size_t prompt_rows = 0;  // That wait for a pass.
};

// The rows that a pass of this many sequences must have room for, so that their prompts do not crawl.
size_t least_batch_rows(size_t sequences, size_t prompt_rows);

// At least the plan's own sequences, if there are as many replies. Further ones take the caches' memory freely, and the
// trunk's only if fewer bytes are then read for a token.
size_t choose_batch_sequences(const ModelConfig& config, const MemoryPlan& plan, const BatchDemand& demand);

}  // namespace millrace

#include "engine/batch_plan.h"

#include <algorithm>

#include "compute/executor/division.h"

namespace millrace {
namespace {

// They take the memory of less than three sequences.
constexpr size_t kPromptRowsKeptFree = 2048;

}  // namespace

size_t least_batch_rows(size_t sequences, size_t prompt_rows) {
  return sequences + std::min(prompt_rows, kPromptRowsKeptFree);
}

size_t choose_batch_sequences(const ModelConfig& config, const MemoryPlan& plan, const BatchDemand& demand) {
  const auto token_expert_bytes =
      static_cast<double>(config.routed_layers() * config.moe.experts_per_token * expert_layout(config.moe).size_bytes);
  const size_t positions = round_up(demand.positions, kPagePositions);
  const auto unheld_bytes = [&](size_t sequences) {
    return plan.unheld_trunk_bytes(sequences * positions, sequences, sequences);
  };
  const auto read_bytes_per_token = [&](size_t sequences) {
    const auto rows = static_cast<double>(sequences);
    return (token_expert_bytes * distinct_experts(config.moe, rows) + static_cast<double>(unheld_bytes(sequences))) /
           rows;
  };
  size_t best = std::min(demand.replies, plan.sequences());
  const size_t most = std::min({demand.replies, kMostBatchSequences, plan.terms.most_rows});
  for (size_t sequences = best + 1; sequences <= most; ++sequences) {
    // Each context has a page to grow by.
    if (!plan.fits(sequences * (positions + kPagePositions), least_batch_rows(sequences, demand.prompt_rows),
                   sequences))
      break;
    if (unheld_bytes(sequences) == 0 || read_bytes_per_token(sequences) < read_bytes_per_token(best)) best = sequences;
  }
  return best;
}

}  // namespace millrace

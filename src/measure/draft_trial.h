#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/engine.h"

// Times drafting where weights are random, and so no drafter is ever right by itself.
namespace millrace {

// Tokens are those that the injected chances lead one to expect, so that a few passes give a steady figure.
struct DraftedText {
  std::string kind;
  std::vector<double> fixed_tokens_per_second;  // For each width, from none.
  double auto_tokens_per_second = 0;
  std::vector<size_t> auto_widths;  // Of each pass.
};

struct DraftTrial {
  std::vector<double> width_seconds;  // Of a pass with that many drafts, drafting included.
  std::vector<DraftedText> texts;
  size_t block_rows = 0;  // Of one pass over text that is fully predictable.
  double block_seconds = 0;

  double plain_tokens_per_second() const { return 1 / width_seconds.front(); }
};

// Any DSpark's worth of small random values.
TensorReader synthetic_draft_tensors();

// The engine's DSpark runs for its time, and its proposals are then replaced by ones that are right as often as was
// published. Each kind of text gets `auto_passes`, and each fixed width one. The engine is left with no drafters.
DraftTrial try_drafts(Engine& engine, size_t auto_passes, uint64_t seed,
                      const std::function<void(double share_done)>& progress);

}  // namespace millrace

#pragma once

#include "engine/continuation.h"

namespace millrace {

// Continues prompts on one sequence, computing only what the previous generation has not.
class Generator {
 public:
  explicit Generator(Engine& engine) : engine_(engine), context_{engine.model().new_sequence()} {}

  // A cancellation ends it with the tokens made so far, and the generator stays usable.
  Generation generate(const GenerationRequest& request, GenerationObserver& observer);

 private:
  // Returns the sequence to its longest known state that the prompt goes on from.
  void rewind_for(const GenerationRequest& request);
  void run(Continuation& continuation, bool takes_snapshot);

  Engine& engine_;
  Context context_;
  Sequence::Snapshot snapshot_;
};

// Equal passes: each reads nearly every expert, so a short last one would cost as much and hide less of it.
size_t next_pass_rows(size_t rows_left, size_t most_rows);

// Throws an Error for a prompt that the model cannot take. It needs no engine, so it can come before a long load.
void check_prompt(const ModelConfig& config, std::span<const TokenId> prompt);

}  // namespace millrace

#pragma once

#include "base/error.h"
#include "engine/continuation.h"

namespace millrace {

// The Error that ended a generation, with the tokens that were made before it.
class GenerationFailed : public Error {
 public:
  GenerationFailed(const char* message, Generation so_far)
      : Error(message), so_far_(std::make_shared<Generation>(std::move(so_far))) {}

  const Generation& so_far() const { return *so_far_; }

 private:
  std::shared_ptr<const Generation> so_far_;
};

// Continues prompts on one sequence, computing only what the previous generation has not.
class Generator {
 public:
  explicit Generator(Engine& engine) : engine_(engine), context_{engine.model().new_sequence()} {}

  // A cancellation ends it with the tokens made so far, and so does a context that fills the memory. The generator
  // stays usable, also after a GenerationFailed.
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

#pragma once

#include <limits>
#include <vector>

#include "engine/engine.h"
#include "engine/sampler.h"

namespace millrace {

struct GenerationRequest {
  std::vector<TokenId> prompt;
  size_t max_new_tokens = std::numeric_limits<size_t>::max();
  SamplingOptions sampling;
  std::vector<TokenId> stop_tokens;  // Besides the checkpoint's own.
  bool logits_for_prompt = false;    // Report every position's logits, not only those that choose a token.
  bool expect_follow_up = false;     // Keep the state at the prompt's end, for a next prompt that goes on from there.
};

enum class FinishReason : uint8_t { kStop, kLength, kInterrupted };

struct GenerationStats {
  size_t reused_tokens = 0;  // Of the prompt, left by the generation before.
  PhaseStats prefill;
  PhaseStats decode;
};

struct Generation {
  std::vector<TokenId> ids;  // With the stop token, if one ended it.
  FinishReason finish_reason = FinishReason::kLength;
  GenerationStats stats;
};

struct PassInfo {
  size_t first_position = 0;
  size_t rows = 0;
  size_t prompt_tokens = 0;

  bool is_prefill() const { return first_position < prompt_tokens; }
};

class GenerationObserver {
 public:
  virtual ~GenerationObserver() = default;
  virtual void on_pass(const PassInfo& /*pass*/) {}
  virtual void on_layer(const PassInfo& /*pass*/, const LayerReport& /*report*/) {}
  virtual void on_logits(std::span<const float> /*logits*/) {}
  virtual void on_pass_end(const PassInfo& /*pass*/, const PhaseStats& /*of_this_pass*/) {}
  // Not called for the stop token.
  virtual void on_token(TokenId /*token*/) {}
};

// Continues prompts on one sequence, computing only what the previous generation has not.
class Generator {
 public:
  explicit Generator(Engine& engine) : engine_(engine), sequence_(engine.model().new_sequence()) {}

  // A cancellation ends it with the tokens made so far, and the generator stays usable.
  Generation generate(const GenerationRequest& request, GenerationObserver& observer);

 private:
  class Run;

  // Returns the sequence to its longest known state that the prompt goes on from.
  void rewind_for(const GenerationRequest& request);

  Engine& engine_;
  Sequence sequence_;
  std::vector<TokenId> tokens_;  // Those in the sequence.
  Sequence::Snapshot snapshot_;
};

// Equal passes: each reads nearly every expert, so a short last one would cost as much and hide less of it.
std::vector<std::span<const TokenId>> split_into_passes(std::span<const TokenId> tokens, size_t most_rows);

// Throws an Error for a prompt that the model cannot take. It needs no engine, so it can come before a long load.
void check_prompt(const ModelConfig& config, std::span<const TokenId> prompt);

}  // namespace millrace

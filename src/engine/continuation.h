#pragma once

#include "base/stopwatch.h"
#include "engine/generation.h"

namespace millrace {

struct Context {
  Sequence sequence;
  std::vector<TokenId> tokens;  // Those that the sequence has taken in.
};

class Continuation;

struct Turn {
  Continuation* continuation = nullptr;
  size_t most_rows = 1;
};

// One pass for all of these. Only a continuation that has the pass to itself checks drafts, since beside others a
// draft's row buys less than theirs.
PhaseStats take_turns(Engine& engine, std::span<const Turn> turns);

// One generation, as steps that can share their passes with others. Everything that it is given must outlive it.
//
// A draft is kept only if it is the token that is drawn for its position, so drafts cannot change the text.
class Continuation {
 public:
  Continuation(Engine& engine, Context& context, const GenerationRequest& request, GenerationObserver& observer);

  // Once the context holds as much of the prompt as can be reused.
  void start();
  size_t prompt_rows_left() const { return request_.prompt.size() - std::min(request_.prompt.size(), length()); }
  // The context's length once the prompt, or else the next token, is in it.
  size_t positions() const { return std::max(request_.prompt.size(), length() + 1); }

  // After each turn: reports the tokens that it drew, and forgets the drafts that were wrong.
  void deliver();
  bool is_finished() const { return result_.finish_reason != FinishReason::kInterrupted; }
  Generation end();

 private:
  friend PhaseStats take_turns(Engine& engine, std::span<const Turn> turns);
  class SharedPass;

  size_t length() const { return context_.tokens.size(); }
  bool is_stop(TokenId token) const;
  bool has_room_after(size_t generated_tokens) const;
  std::vector<TokenId> choose_drafts(size_t most_tokens);
  PassShare begin_pass(size_t most_rows, bool is_alone);
  void take_logits(size_t position, std::span<const float> logits);
  void end_pass(PhaseStats stats, bool is_alone);
  void end_phase();

  Engine& engine_;
  Context& context_;
  const GenerationRequest& request_;
  GenerationObserver& observer_;
  Generation result_{.finish_reason = FinishReason::kInterrupted};
  std::vector<TokenId> history_;  // The prompt, and every token that has been delivered.
  Speculator::OpenGuesses guesses_;

  PassInfo pass_;
  std::vector<TokenId> pass_tokens_;
  bool is_row_real_ = false;  // Whether all drafts before the next logits were right.
  std::vector<TokenId> drawn_;
  std::optional<PhaseStats> to_price_;  // A pass that the speculator has yet to learn from.

  PhaseStats* phase_ = &result_.stats.prefill;
  ReadCounters reads_before_phase_;
  Stopwatch phase_time_;
};

}  // namespace millrace

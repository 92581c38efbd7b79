#pragma once

#include "base/stopwatch.h"
#include "engine/generation.h"

namespace millrace {

struct Context {
  Sequence sequence;
  std::vector<TokenId> tokens;  // Those that the sequence has taken in.
  std::vector<PromptImage> images;

  PromptView view() const { return {tokens, images}; }
};

class Continuation;

struct PassMember {
  Continuation* continuation = nullptr;
  size_t most_rows = 1;
};

// One pass for all of these. Each that decodes may add drafts, priced beside the rows that the pass has by then.
PhaseStats run_shared_pass(Engine& engine, std::span<const PassMember> members, const Residents& residents = {},
                           const std::function<void()>& after_layer = {});

// One generation, as steps that can share their passes with others. Everything that it is given must outlive it.
//
// A draft is kept only if it is the token that is drawn for its position, so drafts cannot change the text.
class Continuation {
 public:
  Continuation(Engine& engine, Context& context, const GenerationRequest& request, GenerationObserver& observer);

  // Once the context holds nothing but a prefix of the prompt. It takes a longer saved one if there is any.
  void start(const Residents& residents);
  // After a pass that failed: goes back to what is saved, to compute the rest again.
  void recover();
  // The tokens that passes must take in before the next can be drawn, unless that is only the last one drawn.
  size_t rows_to_catch_up() const;
  // The context's length once those are in it.
  size_t positions() const { return history_.size(); }
  // The lengths within the prompt whose states it saves.
  const std::vector<size_t>& marks() const { return turn_.marks; }
  size_t generated_tokens() const { return result_.ids.size(); }

  // After start(), recover() and each turn: reports the tokens that it drew, and forgets the drafts that were wrong.
  void deliver();
  bool is_finished() const { return result_.finish_reason != FinishReason::kInterrupted; }
  void cut_short() { result_.finish_reason = FinishReason::kLength; }
  // Saves the context, finished or not.
  Generation end();
  // In place of end() after a failure. It reports the tokens that are drawn, and saves nothing.
  Generation abandon();

 private:
  friend PhaseStats run_shared_pass(Engine& engine, std::span<const PassMember> members, const Residents& residents,
                                    const std::function<void()>& after_layer);
  class SharedPass;

  size_t length() const { return context_.tokens.size(); }
  PromptView history() const { return {history_, request_.images}; }
  bool is_stop(TokenId token) const;
  bool has_room_after(size_t generated_tokens) const;
  std::vector<TokenId> choose_drafts(size_t most_tokens, Company& company);
  void reuse_saved_prefix();
  void begin_pass(bool is_alone);
  SequenceRows begin_catching_up(size_t most_rows);
  SequenceRows begin_decoding(size_t most_drafts, Company& company);
  void take_logits(size_t position, std::span<const float> logits);
  TokenId draw(std::span<const float> logits, size_t position) const;
  PhaseStats end_pass(PhaseStats stats);
  Keeping keeping_at(size_t length);
  void save_prompt_states(double pass_seconds);
  size_t report_drawn();
  void note_ending();
  void end_phase();

  Engine& engine_;
  Context& context_;
  const GenerationRequest& request_;
  GenerationObserver& observer_;
  Generation result_{.finish_reason = FinishReason::kInterrupted};
  std::vector<TokenId> history_;  // The prompt, and every token that has been delivered.
  Speculator::OpenGuesses guesses_;

  PassInfo pass_;
  bool is_catching_up_ = false;
  bool is_alone_ = true;
  std::vector<TokenId> pass_tokens_;
  bool is_row_real_ = false;  // Whether all drafts before the next logits were right.
  std::vector<TokenId> drawn_;
  ImageRows image_rows_;
  std::vector<StateCapture> captures_;
  std::vector<float> prompt_logits_;  // Until they are saved.
  TurnPlan turn_;
  std::vector<size_t> saved_lengths_;
  size_t saved_length_ = 0;
  std::optional<PhaseStats> to_price_;  // A pass that the speculator has yet to learn from.

  PhaseStats* phase_ = &result_.stats.prefill;
  ReadCounters reads_before_phase_;
  Stopwatch phase_time_;
};

}  // namespace millrace

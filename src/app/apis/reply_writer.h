#pragma once

#include <map>

#include "app/apis/job.h"
#include "engine/generation.h"

namespace millrace {

// Turns one choice's tokens into its deltas and its Choice, and ends it at a stop text or when the memory for answers
// is full.
class ReplyWriter final : public GenerationObserver {
 public:
  // `id_seed` is as in ReplyParser.
  ReplyWriter(Job& job, size_t choice, const Tokenizer& tokenizer, size_t layers, uint64_t id_seed = 0);

  void on_pass(const PassInfo& pass) override;
  void on_layer(const PassInfo& pass, const LayerReport& report) override;
  void on_prediction(size_t position, TokenId token, std::span<const float> logits) override;
  void on_token(TokenId token) override;
  bool wants_more() const override { return !has_ended_ && !is_out_of_room_; }

  bool is_out_of_room() const { return is_out_of_room_ && !has_ended_; }

  // The scores that the next token or the end will use, as bytes to store.
  std::string next_scores() const;
  void restore_scores(std::string_view bytes);

  Choice finish(const Generation& generation);

 private:
  void take(std::vector<ReplyEvent> events);
  void add_content(std::string_view text);
  // Posts the content up to here, with the scores that wait.
  void release_content(size_t end);
  void add_prompt_scores();

  Job& job_;
  size_t choice_;
  const Tokenizer& tokenizer_;
  size_t layers_;
  std::optional<ReplyParser> parser_;
  Utf8Stream raw_text_;

  Choice result_;
  bool has_ended_ = false;
  bool is_out_of_room_ = false;
  bool has_answer_ = false;    // Anything but reasoning.
  size_t released_bytes_ = 0;  // The rest of the content may be the beginning of a stop text.
  size_t position_;
  std::map<size_t, ScoredToken> predictions_;  // By position.
  std::vector<ScoredToken> unplaced_scores_;   // Of tokens that have given no text yet.
  size_t released_scores_ = 0;

  std::optional<PromptProgress> progress_;
  double start_seconds_ = 0;
};

}  // namespace millrace

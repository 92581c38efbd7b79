#pragma once

#include "app/apis/reply_writer.h"

namespace millrace {

// One choice of a job: it records each token before the job sees it, and replays those of earlier attempts.
class RecordedChoice final : public GenerationObserver {
 public:
  RecordedChoice(Job& job, size_t choice, const Tokenizer& tokenizer, size_t layers);

  // Shows the job what is recorded beyond tokens(), and finishes the choice if its end is there.
  void replay();
  const std::vector<TokenId>& tokens() const { return tokens_; }
  bool is_finished() const { return is_finished_; }
  bool is_out_of_room() const { return writer_.is_out_of_room(); }
  void finish(const Generation& generation);

  void on_pass(const PassInfo& pass) override { writer_.on_pass(pass); }
  void on_layer(const PassInfo& pass, const LayerReport& report) override { writer_.on_layer(pass, report); }
  void on_prediction(size_t position, TokenId token, std::span<const float> logits) override {
    writer_.on_prediction(position, token, logits);
  }
  void on_token(TokenId token) override;
  bool wants_more() const override { return writer_.wants_more(); }

 private:
  void show_token(TokenId token);
  void show_end(const Generation& generation);

  Job& job_;
  size_t choice_;
  ReplyWriter writer_;
  std::vector<TokenId> tokens_;
  bool is_finished_ = false;
};

}  // namespace millrace

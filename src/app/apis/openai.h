// OpenAI's chat and completions APIs, and what they share with its Responses API.
#pragma once

#include <nlohmann/json.hpp>

#include "app/apis/protocol.h"

namespace millrace {

// As OpenAI spells a token: its text, or "bytes:\xe4\xb8" if that is no whole characters.
std::string spell_token(const Tokenizer& tokenizer, TokenId token);
// For chat completions and responses.
void write_logprobs(const Tokenizer& tokenizer, std::span<const ScoredToken> scores, AnswerWriter& out);

// Chat completions and plain ones have the same frame around their choices.
class ChoicesProtocol : public Protocol {
 public:
  void keep_alive(const std::optional<PromptProgress>& progress, AnswerWriter& out) override;
  void end(const Job& job, AnswerWriter& out) override;
  void fail(const HttpError& error, AnswerWriter& out) override;
  bool shows_progress() const override { return shows_progress_; }

 protected:
  ChoicesProtocol(const ServedModel& model, std::string_view id_start, const char* chunk_kind)
      : model_(model), id_(random_id(id_start)), chunk_kind_(chunk_kind) {}

  // The fields that both have.
  ApiRequest read_shared(const Field& body);
  // A streamed choice that adds no text.
  virtual Object empty_choice(size_t index) const = 0;
  // A choice's last streamed chunk, which may still carry text.
  virtual void write_ending(const Job& job, size_t index, AnswerWriter& out) = 0;

  void chunk(AnswerWriter& out, const std::function<void()>& write_choice) const;
  void answer(const char* kind, const Job& job, AnswerWriter& out, const AnswerWriter::Fill& write_choice) const;
  static const char* finish_reason(Ending ending);

  const ServedModel& model_;

 private:
  Object frame(const char* kind, Object choices) const;

  std::string id_;
  const char* chunk_kind_;
  int64_t created_ = unix_seconds();
  std::string model_name_;
  bool streams_usage_ = false;
  bool shows_progress_ = false;
};

// The model's vocabulary may be padded beyond the tokenizer's.
std::string_view bytes_or_none(const Tokenizer& tokenizer, TokenId token);

}  // namespace millrace

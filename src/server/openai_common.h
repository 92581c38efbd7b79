#pragma once

#include <nlohmann/json.hpp>

#include "server/protocol.h"

namespace millrace {

// As OpenAI spells a token: its text, or "bytes:\xe4\xb8" if that is no whole characters.
std::string spell_token(const Tokenizer& tokenizer, TokenId token);
// For chat completions and responses.
Object logprobs_list(const Tokenizer& tokenizer, std::span<const ScoredToken> scores);

// Chat completions and plain ones have the same frame around their choices.
class ChoicesProtocol : public Protocol {
 public:
  std::string keep_alive(const std::optional<PromptProgress>& progress) override;
  std::string end(const Job& job) override;
  std::string fail(const HttpError& error) override;
  bool shows_progress() const override { return shows_progress_; }

 protected:
  ChoicesProtocol(const ServedModel& model, std::string_view id_start, const char* chunk_kind)
      : model_(model), id_(random_id(id_start)), chunk_kind_(chunk_kind) {}

  // The fields that both have.
  Ask read_shared(const Field& body);
  // A streamed choice that adds no text, unless it `ends` one that still owes some.
  virtual Object empty_choice(const Job* ends, size_t index) = 0;

  Object frame(const char* kind, Object choices) const;
  std::string chunk(const Object& choice) const { return data_event(frame(chunk_kind_, Object::array({choice}))); }
  std::string answer(const char* kind, Object choices, const Job& job) const;
  static const char* finish_reason(Ending ending);

  const ServedModel& model_;

 private:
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

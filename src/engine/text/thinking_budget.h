#pragma once

#include <span>

#include "engine/text/reply_parser.h"

namespace millrace {

// Closes one reply's reasoning once the reply has `tokens` tokens, and again if the model goes back to it.
class ThinkingBudget {
 public:
  // For a chat that thinks. The tokenizer must outlive this.
  ThinkingBudget(const Tokenizer& tokenizer, size_t tokens);

  // The token that must follow `reply`, if any. After a failed pass, `reply` may be shorter than it once was.
  std::optional<TokenId> operator()(std::span<const TokenId> reply);

 private:
  size_t vocab_size_;
  size_t tokens_;
  std::vector<TokenId> closing_;
  ReplyParser parser_;
  size_t next_length_ = 0;
  std::vector<size_t> closing_starts_;
};

}  // namespace millrace

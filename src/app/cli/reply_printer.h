#pragma once

#include <optional>
#include <string>

#include "engine/text/reply_parser.h"

namespace millrace {

// Turns generated ids into text as they come. In a chat, reasoning goes aside and only the answer is the result.
class ReplyPrinter {
 public:
  // `chat` is null for raw text, which can do without a tokenizer. With `silent` the text is only collected.
  ReplyPrinter(const Tokenizer* tokenizer, const ChatRequest* chat, bool silent);

  void push(TokenId token);
  void finish();

  // Raw text is all content.
  const ChatMessage& message() const { return parser_ ? parser_->message() : raw_; }

 private:
  void show(const std::vector<ReplyEvent>& events);
  void show_raw(const std::string& text);

  const Tokenizer* tokenizer_;
  bool silent_;
  std::optional<ReplyParser> parser_;
  bool in_reasoning_ = false;
  Utf8Stream utf8_;
  ChatMessage raw_;
};

}  // namespace millrace

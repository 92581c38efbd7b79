#include "app/cli/reply_printer.h"

#include <utility>

#include "app/cli/console.h"
#include "base/error.h"

namespace millrace {

ReplyPrinter::ReplyPrinter(const Tokenizer* tokenizer, const ChatRequest* chat, bool silent)
    : tokenizer_(tokenizer), silent_(silent) {
  if (chat != nullptr) parser_.emplace(*tokenizer, chat->thinking);
}

void ReplyPrinter::push(TokenId token) {
  const bool has_text = tokenizer_ != nullptr && token < tokenizer_->vocab_size();
  if (!parser_) {
    show_raw(has_text ? utf8_.push(tokenizer_->bytes_of(token)) : utf8_.push(fmt::format("<|token_{}|>", token)));
  } else if (has_text) {
    show(parser_->push(token));
  }
}

void ReplyPrinter::finish() {
  if (parser_) {
    show(parser_->finish());
  } else {
    show_raw(utf8_.finish());
  }
  if (!silent_ && !message().content.empty() && !message().content.ends_with('\n')) console().print("\n");
  console().end_line();
}

void ReplyPrinter::show_raw(const std::string& text) {
  raw_.content += text;
  if (!silent_) console().print(text);
}

void ReplyPrinter::show(const std::vector<ReplyEvent>& events) {
  if (silent_) return;
  for (const ReplyEvent& event : events) {
    if (event.kind == ReplyEvent::Kind::kReasoning) {
      in_reasoning_ = true;
      console().print_aside(event.text);
    } else if (event.kind == ReplyEvent::Kind::kContent) {
      if (std::exchange(in_reasoning_, false)) console().end_line();
      console().print(event.text);
    } else if (event.kind == ReplyEvent::Kind::kToolCallBegin) {
      console().note("the model calls the tool " + quote(event.text) + ", but this command offers no tools");
    }
  }
}

}  // namespace millrace

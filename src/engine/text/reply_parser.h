#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/random.h"
#include "base/system.h"
#include "engine/text/chat_format.h"
#include "engine/text/tokenizer.h"
#include "engine/text/utf8.h"

namespace millrace {

struct ReplyEvent {
  enum class Kind {
    kReasoning,
    kContent,
    // `text` is the tool's name.
    kToolCallBegin,
    // A call's fragments concatenate to its ToolCall::arguments.
    kToolCallArguments,
    // Never comes for a call that is cut off.
    kToolCallEnd,
  };

  Kind kind;
  // Valid UTF-8.
  std::string text;
  // In the events of a call: its position from 0, and its ToolCall::id.
  size_t call_index = 0;
  std::string call_id;
};

// Follows the assistant's turn as it is generated. It reads ids, not text, so a marker that the model spells out with
// ordinary tokens stays text, and no special token ever becomes text. No sequence of valid ids is an error.
class ReplyParser {
 public:
  // After a tag that grows past this, the output is taken for text again.
  static constexpr size_t kMaxTagBytes = 4096;

  // `thinking` is the request's. The tokenizer must outlive the parser.
  // The ids of its calls follow from `id_seed`.
  ReplyParser(const Tokenizer& tokenizer, bool thinking, uint64_t id_seed = random_bits());

  // Ids after the end of the turn are ignored.
  std::vector<ReplyEvent> push(TokenId id);
  // For output that stops before its end token. Harmless after one.
  std::vector<ReplyEvent> finish();

  // Whether an end token has come.
  bool ended() const { return ended_; }
  // Whether an ordinary token would now be reasoning.
  bool is_reasoning() const { return channel_ == Channel::kThink && !tag_ && !ended_; }
  // The turn so far, with its completed calls. Their ids are random, so that they differ from those of other turns.
  const ChatMessage& message() const { return message_; }

 private:
  enum class Channel { kNone, kThink, kResponse, kTools };
  // What the text inside a call belongs to.
  enum class Value { kNone, kString, kJson, kRawArguments };

  struct Tag {
    bool opens;
    std::string header;
  };

  struct OpenCall {
    ToolCall call;
    bool has_members = false;
    bool has_raw_arguments = false;
  };

  void add_text(std::string_view text);
  void open_element(std::string_view header);
  void close_element(std::string_view name);
  void enter(Channel channel);
  void begin_call(const std::string& name);
  void end_call();
  void begin_member(OpenCall& open_call, std::string_view header);
  void end_value();
  void add_arguments(std::string_view fragment);
  void emit_for_call(ReplyEvent::Kind kind, const ToolCall& call, std::string_view text);

  const Tokenizer* tokenizer_;
  ChatMarkers markers_;
  Random call_ids_;
  ChatMessage message_{.role = Role::kAssistant};
  std::vector<ReplyEvent> events_;
  bool ended_ = false;

  Utf8Stream utf8_;
  std::optional<Tag> tag_;
  Channel channel_;
  std::optional<OpenCall> call_;
  Value value_ = Value::kNone;
  // Held until it is whole, since only then is it known to be JSON.
  std::string json_value_;
};

// The text of any reply: a chat's through a ReplyParser, and a raw continuation's as content.
class ReplyText {
 public:
  // `chat` is null for raw text, which can do without a tokenizer.
  ReplyText(const Tokenizer* tokenizer, const ChatRequest* chat);

  std::vector<ReplyEvent> push(TokenId token);
  std::vector<ReplyEvent> finish();
  const ChatMessage& message() const { return parser_ ? parser_->message() : raw_; }

 private:
  std::vector<ReplyEvent> add_raw(std::string text);

  const Tokenizer* tokenizer_;
  std::optional<ReplyParser> parser_;
  Utf8Stream utf8_;
  ChatMessage raw_;
};

}  // namespace millrace

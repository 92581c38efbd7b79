#include "engine/text/reply_parser.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/text/json.h"

namespace millrace {
namespace {

using Kind = ReplyEvent::Kind;

constexpr std::string_view kWhitespace = " \t\r\n";

std::string_view first_word(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kWhitespace), text.size()));
  return text.substr(0, text.find_first_of(kWhitespace));
}

std::string unescape_attribute(std::string_view escaped) {
  std::string value;
  while (!escaped.empty()) {
    const bool is_quote = escaped.starts_with("&quot;");
    value += is_quote ? '"' : escaped[0];
    escaped.remove_prefix(is_quote ? 6 : escaped.starts_with("&amp;") ? 5 : 1);
  }
  return value;
}

// Finds key="value" in a tag's header.
std::optional<std::string> attribute(std::string_view header, std::string_view key) {
  while (true) {
    const size_t equals = header.find("=\"");
    if (equals == std::string_view::npos) return std::nullopt;
    const size_t value_start = equals + 2;
    const size_t value_end = header.find('"', value_start);
    if (value_end == std::string_view::npos) return std::nullopt;
    const std::string_view before = header.substr(0, equals);
    if (before.substr(before.find_last_of(kWhitespace) + 1) == key) {
      return unescape_attribute(header.substr(value_start, value_end - value_start));
    }
    header.remove_prefix(value_end + 1);
  }
}

std::string new_call_id(Random& source) {
  const uint64_t first = source.next();
  return fmt::format("call_{:016x}{:08x}", first, source.next() >> 32);
}

}  // namespace

ReplyParser::ReplyParser(const Tokenizer& tokenizer, bool thinking, uint64_t id_seed)
    : tokenizer_(&tokenizer),
      markers_(ChatMarkers::of(tokenizer)),
      call_ids_(id_seed),
      channel_(thinking ? Channel::kThink : Channel::kResponse) {}

std::vector<ReplyEvent> ReplyParser::push(TokenId id) {
  if (ended_) return {};
  if (!tokenizer_->is_special(id)) {
    add_text(utf8_.push(tokenizer_->bytes_of(id)));
    return std::exchange(events_, {});
  }
  add_text(utf8_.finish());
  if (markers_.ends_turn(id)) {
    ended_ = true;
  } else if (id == markers_.open || id == markers_.close) {
    tag_ = Tag{.opens = id == markers_.open};
  } else if (id == markers_.separator && tag_) {
    const Tag tag = std::move(*tag_);
    tag_.reset();
    if (tag.opens) {
      open_element(tag.header);
    } else {
      close_element(first_word(tag.header));
    }
  }
  return std::exchange(events_, {});
}

std::vector<ReplyEvent> ReplyParser::finish() {
  add_text(utf8_.finish());
  return std::exchange(events_, {});
}

void ReplyParser::add_text(std::string_view text) {
  if (text.empty()) return;
  if (tag_) {
    tag_->header += text;
    if (tag_->header.size() > kMaxTagBytes) tag_.reset();
    return;
  }
  // Words outside every channel are an answer whose opening tag was left out.
  if (channel_ == Channel::kNone && !first_word(text).empty()) channel_ = Channel::kResponse;

  if (channel_ == Channel::kThink) {
    message_.reasoning += text;
    events_.push_back({Kind::kReasoning, std::string(text)});
  } else if (channel_ == Channel::kResponse) {
    message_.content += text;
    events_.push_back({Kind::kContent, std::string(text)});
  } else if (value_ == Value::kString) {
    add_arguments(escape_json(text));
  } else if (value_ == Value::kRawArguments) {
    add_arguments(text);
  } else if (value_ == Value::kJson) {
    json_value_ += text;
  }
}

void ReplyParser::open_element(std::string_view header) {
  const std::string_view name = first_word(header);
  if (name == "think") {
    enter(Channel::kThink);
  } else if (name == "response") {
    enter(Channel::kResponse);
  } else if (name == "tools") {
    enter(Channel::kTools);
  } else if (name == "call") {
    enter(Channel::kTools);
    if (const auto tool = attribute(header, "tool"); tool && !tool->empty()) begin_call(*tool);
  } else if (name == "argument" && call_) {
    begin_member(*call_, header);
  } else if (name == "json" && call_) {
    const bool is_first = !call_->has_members && !call_->has_raw_arguments;
    if (is_first) call_->has_raw_arguments = true;
    end_value();
    if (is_first) value_ = Value::kRawArguments;
  }
}

void ReplyParser::close_element(std::string_view name) {
  if (name == "argument" || name == "json") {
    end_value();
  } else if (name == "call") {
    end_call();
  } else if (name == "message" || (name == "think" && channel_ == Channel::kThink) ||
             (name == "response" && channel_ == Channel::kResponse) ||
             (name == "tools" && channel_ == Channel::kTools)) {
    enter(Channel::kNone);
  }
}

void ReplyParser::enter(Channel channel) {
  end_call();
  channel_ = channel;
}

void ReplyParser::begin_call(const std::string& name) {
  const OpenCall& open_call = call_.emplace(OpenCall{.call = {.id = new_call_id(call_ids_), .name = name}});
  emit_for_call(Kind::kToolCallBegin, open_call.call, name);
}

void ReplyParser::end_call() {
  end_value();
  if (!call_) return;
  OpenCall& open_call = *call_;
  if (open_call.has_members) add_arguments("}");
  if (open_call.call.arguments.empty()) add_arguments("{}");
  emit_for_call(Kind::kToolCallEnd, open_call.call, "");
  message_.tool_calls.push_back(std::move(open_call.call));
  call_.reset();
}

void ReplyParser::begin_member(OpenCall& open_call, std::string_view header) {
  end_value();
  const std::optional<std::string> key = attribute(header, "key");
  if (!key || open_call.has_raw_arguments) return;
  const bool is_string = attribute(header, "type").value_or("string") == "string";
  add_arguments(
      fmt::format("{}\"{}\": {}", open_call.has_members ? ", " : "{", escape_json(*key), is_string ? "\"" : ""));
  open_call.has_members = true;
  value_ = is_string ? Value::kString : Value::kJson;
}

void ReplyParser::end_value() {
  if (value_ == Value::kString) add_arguments("\"");
  // Kept as the model spelled it, so that the turn renders to the same ids again.
  if (value_ == Value::kJson) {
    add_arguments(is_json(json_value_) ? json_value_ : fmt::format("\"{}\"", escape_json(json_value_)));
  }
  json_value_.clear();
  value_ = Value::kNone;
}

void ReplyParser::add_arguments(std::string_view fragment) {
  if (!call_) return;
  call_->call.arguments += fragment;
  emit_for_call(Kind::kToolCallArguments, call_->call, fragment);
}

void ReplyParser::emit_for_call(Kind kind, const ToolCall& call, std::string_view text) {
  events_.push_back({kind, std::string(text), message_.tool_calls.size(), call.id});
}

ReplyText::ReplyText(const Tokenizer* tokenizer, const ChatRequest* chat) : tokenizer_(tokenizer) {
  if (chat != nullptr) parser_.emplace(*tokenizer, chat->thinking);
}

// A model's vocabulary may be padded beyond its tokenizer's.
std::vector<ReplyEvent> ReplyText::push(TokenId token) {
  const bool has_text = tokenizer_ != nullptr && token < tokenizer_->vocab_size();
  if (parser_) return has_text ? parser_->push(token) : std::vector<ReplyEvent>();
  return add_raw(has_text ? utf8_.push(tokenizer_->bytes_of(token)) : utf8_.push(fmt::format("<|token_{}|>", token)));
}

std::vector<ReplyEvent> ReplyText::finish() { return parser_ ? parser_->finish() : add_raw(utf8_.finish()); }

std::vector<ReplyEvent> ReplyText::add_raw(std::string text) {
  raw_.content += text;
  return {{.kind = ReplyEvent::Kind::kContent, .text = std::move(text)}};
}

}  // namespace millrace

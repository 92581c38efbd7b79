#include "app/apis/protocol.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "app/apis/foreign_fields.h"
#include "base/units.h"
#include "engine/text/utf8.h"

namespace millrace {
namespace {

constexpr size_t kPieceBytes = 32 * kKiB;
// Strings are written in slices of this size, since escapes can make one six times as long.
constexpr size_t kStringSliceBytes = 4 * kKiB;

}  // namespace

// A gap is marked by a binary value, which no JSON text can produce.
Object AnswerWriter::gap(size_t number) { return Object::binary({}, number); }

// Events are in ASCII, since some clients split lines at U+2028 and its like.
std::string AnswerWriter::spelled(const Object& scalar) const {
  return scalar.dump(-1, ' ', form_ != Form::kJson, Object::error_handler_t::replace);
}

void AnswerWriter::value(const Object& value, const Fill& fill) {
  if (value.is_binary()) return fill(value.get_binary().subtype());
  if (value.is_string()) return string(value.get_ref<const std::string&>());
  if (value.is_array()) return list(value.size(), [&](size_t index) { this->value(value[index], fill); });
  if (!value.is_object()) return raw(spelled(value));
  raw("{");
  for (auto member = value.begin(); member != value.end(); ++member) {
    if (member != value.begin()) raw(",");
    string(member.key());
    raw(":");
    this->value(*member, fill);
  }
  raw("}");
}

void AnswerWriter::list(size_t count, const std::function<void(size_t index)>& write_item) {
  raw("[");
  for (size_t index = 0; index < count; ++index) {
    if (index > 0) raw(",");
    write_item(index);
  }
  raw("]");
}

void AnswerWriter::string(std::string_view text) {
  raw("\"");
  escaped(text);
  raw("\"");
}

void AnswerWriter::escaped(std::string_view text) {
  const auto is_plain = [](char byte) { return byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\'; };
  while (!text.empty()) {
    size_t end = std::min(text.size(), kStringSliceBytes);
    // A character has at most three further bytes.
    while (end < std::min(text.size(), kStringSliceBytes + 3) && (text[end] & 0xc0) == 0x80) ++end;
    const std::string_view slice = text.substr(0, end);
    text.remove_prefix(end);
    if (std::all_of(slice.begin(), slice.end(), is_plain)) {
      raw(slice);
    } else {
      const std::string quoted = spelled(std::string(slice));
      raw(std::string_view(quoted).substr(1, quoted.size() - 2));
    }
  }
}

void AnswerWriter::decoded(const Tokenizer& tokenizer, std::span<const TokenId> ids, std::string_view rest) {
  raw("\"");
  Utf8Stream stream;
  for (const TokenId id : ids) {
    if (id < tokenizer.vocab_size()) escaped(stream.push(tokenizer.bytes_of(id)));
  }
  escaped(stream.finish());
  escaped(rest);
  raw("\"");
}

void AnswerWriter::data_event(const Object& value, const Fill& fill) {
  raw("data: ");
  this->value(value, fill);
  raw("\n\n");
}

void AnswerWriter::named_event(const Object& value, const Fill& fill) {
  raw(fmt::format("event: {}\n", value.at("type").get_ref<const std::string&>()));
  data_event(value, fill);
}

void AnswerWriter::line(const Object& value, const Fill& fill) {
  this->value(value, fill);
  raw("\n");
}

std::string_view AnswerWriter::content_type() const {
  return form_ == Form::kEvents ? kEventsType : form_ == Form::kLines ? "application/x-ndjson" : kJsonType;
}

void AnswerWriter::raw(std::string_view bytes) {
  if (piece_.size() >= kPieceBytes) {
    sink_.send_part(content_type(), piece_);
    piece_.clear();
  }
  piece_ += bytes;
  written_bytes_ += bytes.size();
}

void AnswerWriter::flush() {
  if (form_ == Form::kJson && !sink_.has_begun_answer()) {
    sink_.respond(200, kJsonType, piece_);
  } else {
    sink_.send_part(content_type(), piece_);
  }
  piece_.clear();
}

namespace {

constexpr size_t kMaxModelNameBytes = 256;
constexpr size_t kUsualRepetitionTokens = 64;

LogitAdjustments read_adjustments(const Field& body, size_t vocab_size) {
  LogitAdjustments adjustments{static_cast<float>(body["presence_penalty"].number_or(0, -2, 2)),
                               static_cast<float>(body["frequency_penalty"].number_or(0, -2, 2))};
  for (const auto& [key, bias] : body["logit_bias"].members()) {
    const std::optional<TokenId> token = parse_whole<TokenId>(key);
    if (!token || *token >= vocab_size)
      fail("logit_bias has the key {}; use token ids from 0 to {}", quote(key), vocab_size - 1);
    adjustments.biases.emplace_back(*token, bias.number_or(0, -100, 100));
  }
  // The second is the name in llama.cpp and Ollama, where it counts the last tokens only.
  const bool is_recent = body["repetition_penalty"].is_null();
  adjustments.repetition_penalty =
      static_cast<float>(body[is_recent ? "repeat_penalty" : "repetition_penalty"].number_or(1, 0.01, 100));
  if (is_recent && adjustments.repetition_penalty != 1) {
    const Field count = body["repeat_last_n"];
    adjustments.repetition_tokens =
        count.is_null() ? kUsualRepetitionTokens : read_token_limit(count).value_or(SIZE_MAX);
  }
  return adjustments;
}

}  // namespace

std::string spell(const Object& value) { return value.dump(-1, ' ', false, Object::error_handler_t::replace); }

// Object::parse() would look for each key among all before it, though a Json repeats none.
Object object_of(const Json& value) {
  if (value.type == Json::Type::kString) return value.text;
  if (value.type != Json::Type::kArray && value.type != Json::Type::kObject) {
    Object scalar = Object::parse(spaced_json(value), nullptr, false);
    return scalar.is_discarded() ? Object() : scalar;  // Only Python reads NaN.
  }
  Object copy = value.type == Json::Type::kArray ? Object::array() : Object::object();
  if (copy.is_object()) copy.get_ref<Object::object_t&>().reserve(value.items.size());
  for (size_t index = 0; index < value.items.size(); ++index) {
    if (copy.is_array()) {
      copy.push_back(object_of(value.items[index]));
    } else {
      copy.get_ref<Object::object_t&>().emplace_back(value.keys[index], object_of(value.items[index]));
    }
  }
  return copy;
}

Object arguments_object(const std::string& arguments) {
  Object input = is_json(arguments) ? Object::parse(arguments, nullptr, false) : Object();
  return input.is_object() ? input : Object{{"unparsed_arguments", arguments}};
}

std::string json_text(const std::function<void(AnswerWriter& out)>& write) {
  TextSink sink;
  AnswerWriter out(sink, AnswerWriter::Form::kJson);
  write(out);
  out.flush();
  return std::move(sink.text);
}

std::unique_ptr<Protocol> make_protocol(std::string_view path, const ServedModel& model) {
  if (path == "/v1/chat/completions") return make_openai_chat(model);
  if (path == "/v1/completions") return make_openai_completions(model);
  if (path == "/v1/responses") return make_response_protocol(model);
  return path == "/v1/messages" ? make_anthropic_messages(model) : nullptr;
}

std::string read_model_name(const Field& body, const ServedModel& model) {
  const std::string name = body["model"].text();
  return name.empty() || name.size() > kMaxModelNameBytes ? model.name : name;
}

ApiRequest read_sampling(const Field& body, const ServedModel& model) {
  refuse_foreign_fields(body);
  return {.sampling = read_wishes(body).for_raw_text(),
          .adjustments = read_adjustments(body, model.vocab_size),
          .streams = body["stream"].flag_or(false),
          .may_be_stored = body["store"].flag_or(true)};
}

std::vector<TokenId> read_token_ids(const Field& list, size_t vocab_size) {
  std::vector<TokenId> ids;
  for (const Field& id : list.items()) ids.push_back(id.required().count(0, vocab_size - 1).value_or(0));
  return ids;
}

std::vector<std::string> read_stop_texts(const Field& stop) {
  std::vector<std::string> texts;
  for (const Field& text : stop.is(Json::Type::kString) ? std::vector{stop} : stop.items()) {
    if (text.text().size() > kMaxStopTextBytes) fail("{} is over {} bytes; shorten it", text.path(), kMaxStopTextBytes);
    if (!text.text().empty()) texts.push_back(text.text());
  }
  if (texts.size() > kMaxStopTexts) fail("{} has {} texts; give at most {}", stop.path(), texts.size(), kMaxStopTexts);
  return texts;
}

std::optional<size_t> read_token_limit(const Field& limit) {
  return limit.is(Json::Type::kNumber) && limit.value().text == "-1" ? std::nullopt : limit.count(0);
}

std::vector<Delta> deltas_of(const Choice& choice) {
  const ChatMessage& message = choice.message;
  std::vector<Delta> deltas;
  if (!message.reasoning.empty()) deltas.push_back({0, {ReplyEvent::Kind::kReasoning, message.reasoning}});
  if (!message.content.empty()) deltas.push_back({0, {ReplyEvent::Kind::kContent, message.content}, choice.scores});
  for (size_t index = 0; index < message.tool_calls.size(); ++index) {
    const ToolCall& call = message.tool_calls[index];
    deltas.push_back({0, {ReplyEvent::Kind::kToolCallBegin, call.name, index, call.id}});
    deltas.push_back({0, {ReplyEvent::Kind::kToolCallArguments, call.arguments, index, call.id}});
    deltas.push_back({0, {ReplyEvent::Kind::kToolCallEnd, "", index, call.id}});
  }
  return deltas;
}

}  // namespace millrace

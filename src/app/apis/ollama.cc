#include "app/apis/ollama.h"

#include <fmt/chrono.h>

#include <cmath>

#include "app/apis/chat_intent.h"
#include "app/apis/client_content.h"
#include "app/apis/foreign_fields.h"
#include "app/apis/openai.h"
#include "app/apis/request_reader.h"
#include "app/apis/resources.h"
#include "engine/text/chat_request.h"

namespace millrace {
namespace {

using Kind = ReplyEvent::Kind;

// Clients compare it with the release that brought the features that they use.
constexpr const char* kOllamaVersion = "0.13.0";

std::string time_stamp() {
  return fmt::format("{:%Y-%m-%dT%H:%M:%S}Z", fmt::gmtime(static_cast<std::time_t>(unix_seconds())));
}

int64_t nanoseconds_of(double seconds) { return std::max<int64_t>(std::llround(seconds * 1e9), 1); }

// They come before the text.
void add_ollama_images(const Field& holder, ChatMessage& message) {
  std::vector<ContentPart> parts;
  for (const Field& image : holder["images"].items()) parts.push_back(image_part(image));
  if (parts.empty()) return;
  parts.push_back({std::exchange(message.content, {})});
  message.parts.insert(message.parts.begin(), parts.begin(), parts.end());
}

ChatMessage read_ollama_message(const Field& field) {
  ChatMessage message{.role = read_role(field["role"], Spellings::kOfAnyClient)};
  read_client_content(field["content"], message);
  add_ollama_images(field, message);
  message.reasoning += field["thinking"].text();
  message.name = field[field["tool_name"].is_null() && message.role == Role::kTool ? "name" : "tool_name"].text();
  message.tool_call_id = field["tool_call_id"].text();
  for (const Field& call : field["tool_calls"].items()) {
    const Field function = call["function"];
    message.tool_calls.push_back(
        {call["id"].text(), function["name"].required().text(), read_arguments(function["arguments"])});
  }
  return message;
}

// POST /api/chat and /api/generate
class OllamaProtocol final : public Protocol {
 public:
  OllamaProtocol(const ServedModel& model, bool is_chat) : model_(model), is_chat_(is_chat) {}

  ApiRequest read(const Field& body) override {
    model_name_ = read_model_name(body, model_);
    refuse_foreign_fields(body);
    const Field options = body["options"];
    ApiRequest api_request = read_sampling(options, model_);
    api_request.streams = body["stream"].flag_or(true);
    // -2 fills the context.
    if (options["num_predict"].value().text != "-2") api_request.max_tokens = read_token_limit(options["num_predict"]);
    api_request.stop_texts = read_stop_texts(options["stop"]);
    if (body["logprobs"].flag_or(false))
      api_request.top_logprobs = body["top_logprobs"].count(0, kMaxTopLogprobs).value_or(0);
    if (!body["context"].items().empty()) millrace::fail("context is not supported; use /api/chat");
    const bool has_images = !body["images"].items().empty();
    if (has_images && is_chat_) millrace::fail("images would be ignored; give them in a message");
    if (has_images && body["raw"].flag_or(false)) millrace::fail("images are not supported with raw; drop one of them");
    only_loads_ = is_chat_ ? body["messages"].items().empty() : body["prompt"].text().empty() && !has_images;
    if (only_loads_) return api_request;
    if (!is_chat_ && body["raw"].flag_or(false)) {
      if (!body["format"].value().text.empty() || body["format"].is(Json::Type::kObject))
        millrace::fail("format is not supported with raw; drop one of them");
      api_request.prompts.push_back({model_.tokenizer.encode(body["prompt"].text(), false, model_.context_tokens)});
    } else {
      read_chat(body).finish(options, model_, api_request);
    }
    // A negative seed is none.
    api_request.sampling.is_seed_drawn |= options["seed"].value().text.starts_with('-');
    if (api_request.sampling.is_seed_drawn) api_request.sampling.seed = random_bits();
    return api_request;
  }

  void whole(const Job& job, AnswerWriter& out) override {
    if (only_loads_) return end(job, out);
    const Choice& choice = job.choices().front();
    write(job, ending(job, piece(choice.message)), choice.scores, out);
  }

  void begin(const Job& /*job*/, AnswerWriter& /*out*/) override {}

  // A call is sent whole.
  void add(const Job& job, const Delta& delta, AnswerWriter& out) override {
    const ReplyEvent& event = delta.event;
    ChatMessage message;
    if (event.kind == Kind::kToolCallBegin) open_call_ = {event.call_id, event.text};
    if (event.kind == Kind::kToolCallArguments) open_call_.arguments += event.text;
    if (event.kind == Kind::kToolCallBegin || event.kind == Kind::kToolCallArguments) return;
    if (event.kind == Kind::kToolCallEnd) message.tool_calls = {open_call_};
    (event.kind == Kind::kReasoning ? message.reasoning : message.content) = event.text;
    write(job, piece(message, event.call_index), delta.scores, out);
  }

  void keep_alive(const std::optional<PromptProgress>& /*progress*/, AnswerWriter& out) override {
    out.line(piece({}));
  }
  void end(const Job& job, AnswerWriter& out) override { out.line(ending(job, piece({}))); }
  void fail(const HttpError& error, AnswerWriter& out) override { out.line(ollama_error(error)); }
  AnswerWriter::Form stream_form() const override { return AnswerWriter::Form::kLines; }

 private:
  ChatIntent read_chat(const Field& body) const {
    ChatIntent intent;
    ChatRequest& chat = intent.chat;
    if (is_chat_) {
      for (const Field& message : body["messages"].items()) chat.messages.push_back(read_ollama_message(message));
      chat.tools = intent.declare_openai_tools(body["tools"], false);
      chat.continues_last_message =
          chat.messages.back().role == Role::kAssistant && chat.messages.back().tool_calls.empty();
    } else {
      if (!body["system"].text().empty())
        chat.messages.push_back({.role = Role::kSystem, .content = body["system"].text()});
      chat.messages.push_back({.role = Role::kUser, .content = body["prompt"].text()});
      add_ollama_images(body, chat.messages.back());
    }
    const Field think = body["think"];
    if (think.is(Json::Type::kString)) set_reasoning_effort(chat, nearest_effort(think.text()));
    if (!think.is(Json::Type::kString)) chat.thinking = think.flag_or(true);
    const Field format = body["format"];
    if (format.is(Json::Type::kObject)) {
      intent.want_schema(format, Strictness::kLenient);
    } else if (format.text() == "json") {
      intent.want_any_object();
    } else if (!format.text().empty()) {
      millrace::fail("format is {}; use json or a schema", quote(format.text()));
    }
    return intent;
  }

  Object piece(const ChatMessage& message, size_t first_call = 0) const {
    Object value = {{"model", model_name_}, {"created_at", time_stamp()}};
    if (is_chat_) value["message"]["role"] = "assistant";
    Object& holder = is_chat_ ? value["message"] : value;
    holder[is_chat_ ? "content" : "response"] = message.content;
    if (!message.reasoning.empty()) holder["thinking"] = message.reasoning;
    for (const ToolCall& call : message.tool_calls) {
      const Object function = {
          {"index", first_call++}, {"name", call.name}, {"arguments", arguments_object(call.arguments)}};
      holder["tool_calls"].push_back({{"id", call.id}, {"function", function}});
    }
    value["done"] = false;
    return value;
  }

  Object ending(const Job& job, Object value) const {
    value.update({{"done", true}, {"done_reason", "load"}});
    if (only_loads_) return value;
    const Choice& choice = job.choices().front();
    value.update({{"done_reason", choice.ending == Ending::kLength ? "length" : "stop"},
                  {"total_duration", nanoseconds_of(time_.seconds())},
                  {"load_duration", 0},
                  {"prompt_eval_count", job.usage().prompt_tokens},
                  {"prompt_eval_duration", nanoseconds_of(choice.prompt_seconds)},
                  {"eval_count", choice.tokens},
                  {"eval_duration", nanoseconds_of(choice.reply_seconds)}});
    return value;
  }

  void write(const Job& job, Object value, std::span<const ScoredToken> scores, AnswerWriter& out) const {
    if (job.api_request().top_logprobs && !scores.empty()) value["logprobs"] = AnswerWriter::gap();
    out.line(value, [&](size_t) { write_logprobs(model_.tokenizer, scores, out); });
  }

  const ServedModel& model_;
  bool is_chat_;
  std::string model_name_;
  bool only_loads_ = false;  // A request with no prompt asks for that, and has no choices.
  ToolCall open_call_;
  Stopwatch time_;
};

}  // namespace

Object ollama_error(const HttpError& error) { return {{"error", error.what()}}; }

std::unique_ptr<Protocol> make_ollama_protocol(const ServedModel& model, bool is_chat) {
  return std::make_unique<OllamaProtocol>(model, is_chat);
}

void describe_as_ollama(HttpExchange& exchange, const ServedModel& model, bool is_loaded, RequestMemory& memory) {
  static const std::string started = time_stamp();
  const std::string_view path = exchange.path();
  if (path != "/api/tags" && path != "/api/ps" && path != "/api/show" && path != "/api/version")
    throw HttpError(404,
                    fmt::format("there is no {}; use /api/chat, generate, tags, show, ps or version", quote(path)));
  expect_method(exchange, path == "/api/show" ? "POST" : "GET");
  if (path == "/api/version") return respond_json(exchange, {{"version", kOllamaVersion}});

  const Object details = {{"parent_model", ""},      {"format", "safetensors"}, {"family", "kimi-k3"},
                          {"families", {"kimi-k3"}}, {"parameter_size", ""},    {"quantization_level", "MXFP4"}};
  if (path == "/api/show") {
    RequestMemory::Lease lease(memory, RequestMemory::Use::kRequest);
    read_request(exchange, {}, lease, [](const Field& /*body*/) {});
    const Object facts = {{"general.architecture", "kimi-k3"},
                          {"general.basename", model.name},
                          {"kimi-k3.context_length", model.context_tokens},
                          {"kimi-k3.vocab_size", model.vocab_size}};
    Object capabilities = {"completion", "tools", "thinking"};
    if (model.images->can_see()) capabilities.push_back("vision");
    return respond_json(exchange, {{"modelfile", ""},
                                   {"parameters", ""},
                                   {"template", ""},
                                   {"details", details},
                                   {"model_info", facts},
                                   {"capabilities", capabilities},
                                   {"modified_at", started}});
  }
  const std::string name = model.name + ":latest";
  const std::string digest = RequestKey({}).add_text(model.identity).text();
  Object entry = {
      {"name", name},      {"model", name}, {"modified_at", started}, {"size", 0}, {"digest", digest + digest},
      {"details", details}};
  if (path == "/api/ps")
    entry.update({{"expires_at", "2999-01-01T00:00:00Z"}, {"size_vram", 0}, {"context_length", model.context_tokens}});
  respond_json(exchange, {{"models", is_loaded || path != "/api/ps" ? Object::array({entry}) : Object::array()}});
}

}  // namespace millrace

#include "app/apis/protocol.h"

#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "app/apis/chat_intent.h"
#include "app/apis/client_content.h"
#include "engine/text/chat_request.h"

namespace millrace {
namespace {

// A budget also sets the effort.
constexpr size_t kLeastHighBudgetTokens = 4096;
constexpr size_t kLeastMaxBudgetTokens = 16384;

// A tool with `defer_loading` is declared where a result first refers to it.
class AnthropicTools {
 public:
  AnthropicTools(const Field& tools, ChatIntent& intent) : intent_(intent) {
    // Anthropic would run that search itself, and without it the model would never learn of them.
    const bool is_search_hosted = std::ranges::any_of(
        tools.items(), [](const Field& tool) { return tool["type"].text().starts_with("tool_search_tool"); });
    std::vector<Json> declarations;
    for (const Field& tool : tools.items()) {
      if (!is_described(tool.required())) continue;
      if (!names_.insert(tool["name"].text()).second)
        fail("{} is a second tool named {}; give each its own name", tool.path(), quote(tool["name"].text()));
      if (tool["defer_loading"].flag_or(false) && !is_search_hosted) {
        deferred_.emplace(tool["name"].required().text(), tool);
      } else {
        declarations.push_back(declare(tool));
      }
    }
    intent.chat.tools = spell_tools(std::move(declarations));
  }

  void load(const std::string& name) {
    if (const auto tool = deferred_.extract(name)) loaded_.push_back(declare(tool.mapped()));
  }

  // It must not come between the results of one turn.
  void add_loaded_to_history() {
    if (!loaded_.empty())
      intent_.chat.messages.push_back({.role = Role::kSystem, .tools = spell_tools(std::exchange(loaded_, {}))});
  }

 private:
  // The others have no schema. Those that Anthropic would run itself are left out.
  static bool is_described(const Field& tool) {
    const std::string& type = tool["type"].text();
    if (type.empty() || type == "custom" || !tool["input_schema"].is_null()) return true;
    if (tool.has("function") || tool.has("parameters"))
      fail("{} has the form of OpenAI's tools; give it a name and an input_schema", tool.path());
    for (const char* start : {"bash_", "text_editor_", "computer_", "memory_"}) {
      if (type.starts_with(start))
        fail("{} has the type {}, which only Claude knows; declare it with an input_schema", tool.path(), quote(type));
    }
    return false;
  }

  Json declare(const Field& tool) {
    Json description = tool["description"].value();
    if (const Field examples = tool["input_examples"]; !examples.items().empty())
      description = Json::string(description.text + "\nExamples of its input: " + spaced_json(examples.value()));
    return intent_.declare_tool(tool, tool["name"].text(), description, tool["input_schema"]);
  }

  ChatIntent& intent_;
  std::set<std::string> names_;
  std::map<std::string, Field> deferred_;
  std::vector<Json> loaded_;
};

// Each tool result is a message of its own, before the rest.
void read_message(const Field& field, std::vector<ChatMessage>& messages, AnthropicTools& tools) {
  ChatMessage message{.role = read_role(field["role"], Spellings::kOfAnyClient)};
  const Field content = field["content"];
  const size_t earlier_messages = messages.size();
  if (!content.is(Json::Type::kArray)) read_client_content(content, message);
  for (const Field& block : content.is(Json::Type::kArray) ? content.items() : std::vector<Field>()) {
    const std::string& type = block.value()["type"].text;
    if (type == "tool_use") {
      message.tool_calls.push_back(
          {block["id"].text(), block["name"].required().text(), read_arguments(block["input"])});
    } else if (type == "tool_result") {
      messages.push_back({.role = Role::kTool, .tool_call_id = block["tool_use_id"].text()});
      if (block["is_error"].flag_or(false)) messages.back().content = "Error: ";
      read_client_content(block["content"], messages.back());
      for (const Json& part : block["content"].value().items) tools.load(part["tool_name"].text);
    } else {
      add_client_part(block, message);
    }
  }
  tools.add_loaded_to_history();
  if (messages.size() == earlier_messages || !message.parts.empty()) messages.push_back(std::move(message));
}

void read_anthropic_choice(const Field& choice, AnthropicTools& tools, ChatIntent& intent) {
  const std::string& type = choice["type"].text();
  if (!type.empty() && type != "auto" && type != "any" && type != "tool" && type != "none")
    fail("{} is {}; use auto, any, tool or none", choice["type"].path(), quote(type));
  if (type == "none") intent.chat.tool_choice = ToolChoice::kNone;
  if (type == "any" || type == "tool") intent.chat.tool_choice = ToolChoice::kRequired;
  if (type != "tool") return;
  tools.load(choice["name"].required().text());
  tools.add_loaded_to_history();
  intent.limit_calls_to(choice, {choice["name"].text()});
}

std::string read_effort(const Field& body) {
  const Field type = body["thinking"]["type"];
  if (type.is_null() || type.text() == "disabled") return "none";
  if (type.text() != "enabled" && type.text() != "adaptive")
    fail("{} is {}; use enabled, adaptive or disabled", type.path(), quote(type.text()));
  if (const Field effort = body["output_config"]["effort"]; !effort.is_null())
    return std::string(nearest_effort(effort.text()));
  const size_t budget = body["thinking"]["budget_tokens"].count(0).value_or(kLeastMaxBudgetTokens);
  return budget < kLeastHighBudgetTokens ? "low" : budget < kLeastMaxBudgetTokens ? "high" : "max";
}

}  // namespace

ApiRequest read_anthropic_request(const Field& body, const ServedModel& model) {
  ApiRequest api_request = read_sampling(body, model);
  api_request.max_tokens = read_token_limit(body["max_tokens"]);
  api_request.stop_texts = read_stop_texts(body["stop_sequences"]);
  api_request.ends_after_one_call = body["tool_choice"]["disable_parallel_tool_use"].flag_or(false);

  api_request.thinking_budget_tokens = body["thinking"]["budget_tokens"].count(0);

  ChatIntent intent;
  ChatRequest& chat = intent.chat;
  AnthropicTools tools(body["tools"], intent);
  ChatMessage system{.role = Role::kSystem};
  read_client_content(body["system"], system);
  if (!system.content.empty() || !system.parts.empty()) chat.messages.push_back(std::move(system));
  if (body["messages"].required().items().empty()) fail("messages is empty; give at least one message");
  for (const Field& message : body["messages"].items()) read_message(message, chat.messages, tools);
  chat.continues_last_message = chat.messages.back().role == Role::kAssistant;
  read_anthropic_choice(body["tool_choice"], tools, intent);
  set_reasoning_effort(chat, read_effort(body));
  const Field format = body["output_format"].is_null() ? body["output_config"]["format"] : body["output_format"];
  if (!format.is_null()) intent.want_schema(format["schema"], Strictness::kStrict);
  intent.finish(body, model, api_request);
  return api_request;
}

// POST /v1/messages

namespace {

using Kind = ReplyEvent::Kind;

// Clients send it back with the thinking, and nothing here checks it.
constexpr const char* kSignature = "unsigned";

const char* stop_reason(Ending ending) {
  constexpr std::array kReasons = {"end_turn", "max_tokens", "stop_sequence", "tool_use"};
  return kReasons.at(static_cast<size_t>(ending));
}

// Anthropic's count of input tokens leaves out those that were cached.
Object anthropic_usage(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.completion_tokens}};
}

Object ending_object(const Choice& choice) {
  return {{"stop_reason", stop_reason(choice.ending)},
          {"stop_sequence", choice.stop_text.empty() ? Object() : Object(choice.stop_text)}};
}

// A stream begins each block without its text.
Object block_for(const ReplyEvent& event, bool is_whole) {
  const std::string text = is_whole ? event.text : "";
  if (event.kind == Kind::kContent) return {{"type", "text"}, {"text", text}};
  if (event.kind == Kind::kReasoning)
    return {{"type", "thinking"}, {"thinking", text}, {"signature", is_whole ? kSignature : ""}};
  return {{"type", "tool_use"}, {"id", event.call_id}, {"name", event.text}, {"input", Object::object()}};
}

class AnthropicMessages final : public Protocol {
 public:
  explicit AnthropicMessages(const ServedModel& model) : model_(model) {}

  ApiRequest read(const Field& body) override {
    message_ = {{"id", random_id("msg_")},    {"type", "message"},
                {"role", "assistant"},        {"model", read_model_name(body, model_)},
                {"content", Object::array()}, {"stop_reason", nullptr},
                {"stop_sequence", nullptr}};
    return read_anthropic_request(body, model_);
  }

  void whole(const Job& job, AnswerWriter& out) override {
    Object& content = message_["content"];
    for (const Delta& delta : deltas_of(job.choices().front())) {
      if (delta.event.kind == Kind::kToolCallArguments) {
        content.back()["input"] = arguments_object(delta.event.text);
      } else if (delta.event.kind != Kind::kToolCallEnd) {
        content.push_back(block_for(delta.event, true));
      }
    }
    message_.update(ending_object(job.choices().front()));
    message_["usage"] = anthropic_usage(job.usage());
    out.value(message_);
  }

  void begin(const Job& job, AnswerWriter& out) override {
    message_["usage"] = anthropic_usage({job.api_request().prompts.front().ids.size()});
    out.named_event({{"type", "message_start"}, {"message", message_}});
  }

  void add(const Job& /*job*/, const Delta& delta, AnswerWriter& out) override {
    const ReplyEvent& event = delta.event;
    if (event.kind == Kind::kToolCallEnd) return close_block(out);
    if (event.kind == Kind::kToolCallArguments) return block_delta("input_json_delta", "partial_json", event.text, out);
    if (event.kind == Kind::kToolCallBegin || event.kind != open_kind_) {
      close_block(out);
      out.named_event(
          {{"type", "content_block_start"}, {"index", blocks_}, {"content_block", block_for(event, false)}});
      open_kind_ = event.kind;
    }
    if (event.kind == Kind::kContent) block_delta("text_delta", "text", event.text, out);
    if (event.kind == Kind::kReasoning) block_delta("thinking_delta", "thinking", event.text, out);
  }

  void keep_alive(const std::optional<PromptProgress>& /*progress*/, AnswerWriter& out) override {
    out.named_event({{"type", "ping"}});
  }

  void end(const Job& job, AnswerWriter& out) override {
    close_block(out);
    out.named_event({{"type", "message_delta"},
                     {"delta", ending_object(job.choices().front())},
                     {"usage", anthropic_usage(job.usage())}});
    out.named_event({{"type", "message_stop"}});
  }

  void fail(const HttpError& error, AnswerWriter& out) override { out.named_event(anthropic_error(error)); }

 private:
  void block_delta(const char* type, const char* key, const std::string& text, AnswerWriter& out) const {
    out.named_event({{"type", "content_block_delta"}, {"index", blocks_}, {"delta", {{"type", type}, {key, text}}}});
  }

  void close_block(AnswerWriter& out) {
    if (!open_kind_) return;
    if (open_kind_ == Kind::kReasoning) block_delta("signature_delta", "signature", kSignature, out);
    open_kind_.reset();
    out.named_event({{"type", "content_block_stop"}, {"index", blocks_++}});
  }

  const ServedModel& model_;
  Object message_;
  std::optional<Kind> open_kind_;  // Of the event that began the open block.
  size_t blocks_ = 0;              // That are closed.
};

}  // namespace

Object anthropic_error(const HttpError& error) {
  const std::map<int, const char*> types = {
      {401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"}, {413, "request_too_large"},
      {429, "rate_limit_error"},     {500, "api_error"},        {503, "overloaded_error"}};
  const auto known = types.find(error.status());
  return {
      {"type", "error"},
      {"error", {{"type", known == types.end() ? "invalid_request_error" : known->second}, {"message", error.what()}}}};
}

std::unique_ptr<Protocol> make_anthropic_messages(const ServedModel& model) {
  return std::make_unique<AnthropicMessages>(model);
}

}  // namespace millrace

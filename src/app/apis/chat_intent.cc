#include "app/apis/chat_intent.h"

#include <algorithm>

#include "engine/grammar/reply_guide.h"

namespace millrace {
namespace {

constexpr size_t kMaxTools = 2048;
constexpr size_t kMaxToolNameBytes = 256;

// Some releases of Claude Code begin with a line for Anthropic's accounts, which changes with every request.
void drop_billing_line(std::string& text) {
  if (text.starts_with("x-anthropic-billing-header:")) text.erase(0, std::min(text.find('\n'), text.size() - 1) + 1);
}

}  // namespace

std::string spell_tools(std::vector<Json> declarations) {
  return declarations.empty() ? "" : sorted_compact_json(Json::array(std::move(declarations)));
}

void ChatIntent::allow_tool(const Field& tool, const std::string& name, const Field& parameters, bool is_strict,
                            bool may_replace) {
  if (name.empty() || name.size() > kMaxToolNameBytes)
    fail("{} has no name of 1 to {} bytes; give it one", tool.path(), kMaxToolNameBytes);
  if (has_tool(name) && !may_replace)
    fail("{} is a second tool named {}; give each its own name", tool.path(), quote(name));
  if (calls_.size() == kMaxTools) fail("there are more than {} tools; give fewer", kMaxTools);
  if (!parameters.is_null() && !parameters.is(Json::Type::kObject)) parameters.fail_type("a schema");
  calls_[name] = call_format(name, parameters, is_strict ? Strictness::kStrict : Strictness::kLenient);
  has_tools_ = true;
  if (is_strict) format_key_.add_text(name).add_text(spaced_json(parameters.value()));
}

Json ChatIntent::declare_tool(const Field& tool, const std::string& name, const Json& description,
                              const Field& parameters, bool may_replace) {
  allow_tool(tool, name, parameters, tool["strict"].flag_or(false), may_replace);
  Json function =
      Json::object({{"name", Json::string(name)}, {"description", description}, {"parameters", parameters.value()}});
  return Json::object({{"type", Json::string("function")}, {"function", std::move(function)}});
}

std::string ChatIntent::declare_openai_tools(const Field& tools, bool may_replace) {
  std::vector<Json> declarations;
  for (const Field& tool : tools.items()) {
    const std::string& type = tool.required()["type"].text();
    if (type == "custom") fail("{} is a custom tool, which only /v1/responses takes; make it a function", tool.path());
    // Tools that a provider would run itself are left out. Moonshot's have a function too.
    const bool is_described = tool.has("function") || tool.has("parameters") || tool.has("input_schema");
    if (!type.empty() && type != "function") {
      if (type == "builtin_function" || !is_described) continue;
      fail("{} is {}; use function", tool["type"].path(), quote(type));
    }
    const Field function = tool["function"].is_null() ? tool : tool["function"];
    for (const Field& misplaced : {function["input_schema"], function["inputSchema"], tool["parameters"]}) {
      if (function["parameters"].is_null() && !misplaced.is_null())
        fail("{} would be ignored; give it as {}", misplaced.path(), function["parameters"].path());
    }
    allow_tool(tool, function["name"].text(), function["parameters"],
               function["strict"].flag_or(tool["strict"].flag_or(false)), may_replace);
    declarations.push_back(tool.value());
  }
  return spell_tools(std::move(declarations));
}

void ChatIntent::limit_calls_to(const Field& choice, const std::vector<std::string>& names) {
  std::map<std::string, CallFormat> allowed;
  for (const std::string& name : names) {
    if (!has_tool(name)) fail("{} names {}; name one of the tools", choice.path(), quote(name));
    allowed[name] = calls_[name];
    format_key_.add_text(name);
  }
  calls_ = std::move(allowed);
}

void ChatIntent::want_schema(const Field& schema, Strictness strictness) {
  answer_ = answer_grammar(schema.required(), strictness);
  chat.response_format = ResponseFormat::kJsonSchema;
  chat.response_schema = sorted_compact_json(schema.value());
  format_key_.add_text(spaced_json(schema.value()));
}

void ChatIntent::want_any_object() {
  answer_ = std::ranges::find(any_argument(), "object", &ArgumentForm::type)->grammar;
  chat.response_format = ResponseFormat::kJsonObject;
}

// The chat format would drop the text of a message that declares tools.
void ChatIntent::tidy_system_messages() {
  std::vector<ChatMessage> tidy;
  for (ChatMessage& message : chat.messages) {
    if (message.role != Role::kSystem) {
      tidy.push_back(std::move(message));
      continue;
    }
    if (tidy.empty()) drop_billing_line(message.parts.empty() ? message.content : message.parts.front().text);
    std::erase_if(message.parts, [](const ContentPart& part) { return part.is_text() && part.text.empty(); });
    std::string tools = std::exchange(message.tools, {});
    if (tools.empty() || !message.content.empty() || !message.parts.empty()) tidy.push_back(std::move(message));
    if (!tools.empty()) tidy.push_back({.role = Role::kSystem, .tools = std::move(tools)});
  }
  chat.messages = std::move(tidy);
}

std::shared_ptr<ReplyFormat> ChatIntent::make_format(const ServedModel& model) {
  const bool must_call = chat.tool_choice == ToolChoice::kRequired;
  if (must_call && calls_.empty()) fail("tool_choice requires a call; give tools too");
  if (!answer_ && !has_tools_ && chat.tool_choice == ToolChoice::kAuto) return nullptr;
  if (!chat.add_generation_prompt && !chat.continues_last_message) {
    if (!answer_ && chat.tool_choice == ToolChoice::kAuto) return nullptr;
    fail("without add_generation_prompt no format or tool_choice can be enforced; drop one of them");
  }
  auto format = std::make_shared<ReplyFormat>(ReplyFormat{answer_, {}, must_call, chat.begins_thinking()});
  for (auto& [name, call] : calls_) {
    if (chat.tool_choice != ToolChoice::kNone) format->calls.push_back(std::move(call));
  }
  if (!chat.continues_last_message) return format;
  const ChatMessage& begun = chat.messages.back();
  model.tokenizer.append_ids(begun.content, false, model.context_tokens, format->answer_start);
  for (const ContentPart& part : begun.parts)
    model.tokenizer.append_ids(part.text, false, model.context_tokens, format->answer_start);
  if (must_call) format->answer_start.clear();  // The call follows it.
  [[maybe_unused]] const ReplyCursor refuses_a_misfit(*format, *model.grammars);
  return format;
}

void ChatIntent::finish(const Field& body, const ServedModel& model, ApiRequest& api_request) {
  tidy_system_messages();
  if (chat.continues_last_message &&
      (chat.messages.back().role != Role::kAssistant || !chat.messages.back().tool_calls.empty()))
    fail("only the assistant's text can be continued; end the messages with that, or with the user's");
  std::optional<RequestMemory::Lease> decoding;
  if (model.memory != nullptr) decoding.emplace(*model.memory, RequestMemory::Use::kRequest);
  read_images(chat, *model.images, model.context_tokens, [&decoding](uint64_t size_bytes) {
    if (decoding) decoding->hold(size_bytes);
  });
  if (model.family == ModelFamily::kK31Pro) join_text_parts(chat);
  api_request.prompts.push_back(encode_marked_chat(model.tokenizer, chat, model.context_tokens));
  api_request.is_chat = true;
  api_request.thinks = chat.begins_thinking();
  api_request.format = make_format(model);
  api_request.format_key = format_key_.text();
  api_request.sampling = read_wishes(body).for_chat(model.sampling, has_tools_);
  // The others are vLLM's and llama.cpp's names.
  for (const char* key : {"thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget"}) {
    if (!api_request.thinking_budget_tokens) api_request.thinking_budget_tokens = read_token_limit(body[key]);
  }
}

}  // namespace millrace

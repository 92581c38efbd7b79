#include "app/server/anthropic_request.h"

#include "engine/text/chat_request.h"

namespace millrace {
namespace {

// The model has levels of effort, and no budget.
constexpr size_t kLeastHighBudgetTokens = 4096;
constexpr size_t kLeastMaxBudgetTokens = 16384;

// Each tool result is a message of its own, before the rest.
void read_message(const Field& field, std::vector<ChatMessage>& messages) {
  ChatMessage message{.role = read_role(field["role"], Spellings::kOfAnyClient)};
  const Field content = field["content"];
  const size_t earlier_messages = messages.size();
  if (!content.is(Json::Type::kArray)) read_content(content, message);
  for (const Field& block : content.is(Json::Type::kArray) ? content.items() : std::vector<Field>()) {
    const std::string type = block["type"].text();
    if (type == "thinking" || type == "redacted_thinking") {
      message.reasoning += block["thinking"].text();
    } else if (type == "tool_use") {
      message.tool_calls.push_back(
          {block["id"].text(), block["name"].required().text(), read_arguments(block["input"])});
    } else if (type == "tool_result") {
      messages.push_back({.role = Role::kTool, .tool_call_id = block["tool_use_id"].text()});
      read_content(block["content"], messages.back());
    } else {
      message.parts.push_back(read_part(block));
    }
  }
  if (messages.size() == earlier_messages || !message.parts.empty()) messages.push_back(std::move(message));
}

// Tools that Anthropic would run itself have no schema, and are left out.
void read_anthropic_tools(const Field& body, ChatRequest& chat) {
  std::vector<Json> tools;
  for (const Field& tool : body["tools"].items()) {
    if (!tool["input_schema"].is_null() || tool["type"].is_null())
      tools.push_back(declare_tool(tool["name"], tool["description"], tool["input_schema"]));
  }
  const Field type = body["tool_choice"]["type"];
  const std::string& choice = type.text();
  if (!choice.empty() && choice != "auto" && choice != "any" && choice != "tool" && choice != "none")
    fail("{} is {}; use auto, any, tool or none", type.path(), quote(choice));
  chat.tool_choice = choice == "any" ? ToolChoice::kRequired : choice == "none" ? ToolChoice::kNone : ToolChoice::kAuto;
  declare_tools(std::move(tools), choice == "tool" ? body["tool_choice"]["name"].required() : Field::absent(), chat);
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

// A last message of the assistant's is the beginning of the reply.
std::string take_reply_start(ChatRequest& chat) {
  if (chat.messages.back().role != Role::kAssistant) return "";
  const ChatMessage last = std::move(chat.messages.back());
  chat.messages.pop_back();
  if (chat.thinking || !last.tool_calls.empty())
    fail("a reply can be continued only as text and without thinking; end the messages with the user's");
  std::string text = last.content;
  for (const ContentPart& part : last.parts) text += part.text;
  return text;
}

}  // namespace

ApiRequest read_anthropic_request(const Field& body, const ServedModel& model) {
  ApiRequest api_request = read_sampling(body, model);
  api_request.max_tokens = body["max_tokens"].count(0);
  api_request.stop_texts = read_stop_texts(body["stop_sequences"]);
  api_request.ends_after_one_call = body["tool_choice"]["disable_parallel_tool_use"].flag_or(false);

  ChatRequest chat;
  ChatMessage system{.role = Role::kSystem};
  read_content(body["system"], system);
  if (!system.content.empty() || !system.parts.empty()) chat.messages.push_back(std::move(system));
  if (body["messages"].required().items().empty()) fail("messages is empty; give at least one message");
  for (const Field& message : body["messages"].items()) read_message(message, chat.messages);
  read_anthropic_tools(body, chat);
  set_reasoning_effort(chat, read_effort(body));
  const Field format = body["output_format"].is_null() ? body["output_config"]["format"] : body["output_format"];
  if (!format.is_null()) {
    chat.response_format = ResponseFormat::kJsonSchema;
    chat.response_schema = sorted_compact_json(format["schema"].required().value());
  }

  const std::vector<TokenId> reply_start = model.tokenizer.encode(take_reply_start(chat), false, model.context_tokens);
  set_chat(chat, model, api_request);
  std::vector<TokenId>& ids = api_request.prompts.front().ids;
  ids.insert(ids.end(), reply_start.begin(), reply_start.end());
  return api_request;
}

}  // namespace millrace

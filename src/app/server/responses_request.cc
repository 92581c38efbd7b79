#include "app/server/responses_request.h"

#include "engine/text/chat_request.h"

namespace millrace {
namespace {

// One turn's reasoning, text and calls are items of their own, in that order.
ChatMessage& assistant_turn(std::vector<ChatMessage>& messages, bool is_call) {
  const bool goes_on = !messages.empty() && messages.back().role == Role::kAssistant &&
                       (is_call || (messages.back().tool_calls.empty() && messages.back().content.empty() &&
                                    messages.back().parts.empty()));
  return goes_on ? messages.back() : messages.emplace_back(ChatMessage{.role = Role::kAssistant});
}

void read_item(const Field& item, std::vector<ChatMessage>& messages) {
  const std::string type = item["type"].text();
  if (type.empty() || type == "message") {
    const Role role = read_role(item["role"], Spellings::kOfAnyClient);
    read_content(item["content"],
                 role == Role::kAssistant ? assistant_turn(messages, false) : messages.emplace_back(ChatMessage{role}));
  } else if (type == "reasoning") {
    std::string& reasoning = assistant_turn(messages, false).reasoning;
    for (const Field& part : item[item["content"].items().empty() ? "summary" : "content"].items())
      reasoning += part["text"].text();
  } else if (type == "function_call") {
    assistant_turn(messages, true)
        .tool_calls.push_back({item["call_id"].text(), item["name"].required().text(), item["arguments"].text()});
  } else if (type == "function_call_output") {
    messages.push_back({.role = Role::kTool, .tool_call_id = item["call_id"].text()});
    read_content(item["output"], messages.back());
  } else {
    fail("{} has the type {}, which is not supported; send messages, reasoning and function calls", item.path(),
         quote(type));
  }
}

// Tools that OpenAI would run itself are left out.
void read_tools(const Field& body, ChatRequest& chat) {
  std::vector<Json> tools;
  for (const Field& tool : body["tools"].items()) {
    if (tool["type"].text() == "function")
      tools.push_back(declare_tool(tool["name"], tool["description"], tool["parameters"]));
  }
  const Field choice = body["tool_choice"];
  chat.tool_choice = read_tool_choice(choice);
  declare_tools(std::move(tools), choice.is(Json::Type::kObject) ? choice["name"].required() : Field::absent(), chat);
}

ChatRequest read_chat(const Field& body) {
  ChatRequest chat;
  if (const std::string instructions = body["instructions"].text(); !instructions.empty())
    chat.messages.push_back({.role = Role::kSystem, .content = instructions});
  const Field input = body["input"].required();
  if (input.is(Json::Type::kString)) {
    chat.messages.push_back({.role = Role::kUser, .content = input.text()});
  } else {
    if (input.items().empty()) fail("input is empty; give at least one message");
    for (const Field& item : input.items()) read_item(item, chat.messages);
  }
  read_tools(body, chat);
  if (const Field effort = body["reasoning"]["effort"]; !effort.is_null())
    set_reasoning_effort(chat, nearest_effort(effort.text()));
  read_response_format(body["text"]["format"], chat);
  if (chat.response_format == ResponseFormat::kJsonSchema)
    chat.response_schema = sorted_compact_json(body["text"]["format"]["schema"].required().value());
  return chat;
}

}  // namespace

ApiRequest read_responses_request(const Field& body, const ServedModel& model) {
  for (const char* key : {"previous_response_id", "conversation", "prompt"}) {
    if (!body[key].is_null()) fail("{} is not supported, since no response is stored; send the whole input", key);
  }
  if (body["background"].flag_or(false)) fail("background is not supported; stream the response instead");
  ApiRequest api_request = read_sampling(body, model);
  api_request.max_tokens = body["max_output_tokens"].count(0);
  api_request.stop_texts = read_stop_texts(body["stop"]);
  api_request.ends_after_one_call = !body["parallel_tool_calls"].flag_or(true);
  if (const auto alternatives = body["top_logprobs"].count(0, kMaxTopLogprobs); alternatives > 0U)
    api_request.top_logprobs = alternatives;
  for (const Field& wanted : body["include"].items()) {
    if (wanted.text() == "message.output_text.logprobs")
      api_request.top_logprobs = api_request.top_logprobs.value_or(0);
  }
  set_chat(read_chat(body), model, api_request);
  return api_request;
}

}  // namespace millrace

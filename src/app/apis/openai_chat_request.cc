#include "app/apis/openai_chat_request.h"

#include "app/apis/client_content.h"
#include "engine/text/chat_request.h"

namespace millrace {
namespace {

void refuse_other_outputs(const Field& body) {
  for (const Field& modality : body["modalities"].items()) {
    if (modality.text() != "text") fail("{} is {}; ask for text only", modality.path(), quote(modality.text()));
  }
  if (!body["web_search_options"].is_null())
    fail("web_search_options is not supported; send tools that the client runs");
  if (body["function_call"].is(Json::Type::kObject)) fail("function_call is not supported; use tool_choice");
  if (body["echo"].flag_or(false)) fail("echo is not supported in a chat; leave it out");
}

// The fields that the chat format does not know.
void read_message_extras(const Field& field, ChatMessage& message, ChatIntent& intent) {
  if (message.role == Role::kSystem) message.tools = intent.declare_openai_tools(field["tools"], true);
  if (message.role != Role::kSystem && !field["tools"].value().items.empty())
    fail("{} is not in a system message; move it to one", field["tools"].path());
  if (message.role != Role::kAssistant && !field["tool_calls"].value().items.empty())
    fail("{} is not in the assistant's message; move it to one", field["tool_calls"].path());
  if (message.role != Role::kAssistant) return;
  if (!field["function_call"].is_null())
    fail("{} is not supported; send it in tool_calls", field["function_call"].path());
  if (!field["refusal"].text().empty()) message.parts.push_back({field["refusal"].text()});
  for (const char* key : {"reasoning_details", "thinking_blocks"}) {
    for (const Field& block : message.reasoning.empty() ? field[key].items() : std::vector<Field>())
      message.reasoning += block["text"].text() + block["thinking"].text() + block["summary"].value().text;
  }
}

// Moonshot's object, then OpenRouter's, then two switches of other servers.
void read_thinking_fields(const Field& body, ChatRequest& chat, ApiRequest& api_request) {
  for (const char* key : {"enable_thinking", "think"}) {
    if (body[key].is(Json::Type::kBoolean)) chat.thinking = body[key].flag_or(true);
  }
  const Field thinking = body["thinking"];
  const Field reasoning = body["reasoning"];
  chat.thinking = reasoning["enabled"].flag_or(chat.thinking);
  const Field type = thinking["type"];
  if (!type.is_null() && type.text() != "enabled" && type.text() != "adaptive" && type.text() != "disabled")
    fail("{} is {}; use enabled or disabled", type.path(), quote(type.text()));
  if (!type.is_null()) chat.thinking = type.text() != "disabled";
  const Field effort = thinking["effort"].is_null() ? reasoning["effort"] : thinking["effort"];
  if (chat.thinking && !effort.is_null()) set_reasoning_effort(chat, nearest_effort(effort.text()));
  api_request.thinking_budget_tokens =
      read_token_limit(thinking.is_null() ? reasoning["max_tokens"] : thinking["budget_tokens"]);
}

void read_chosen_tools(const Field& choice, ChatIntent& intent) {
  if (!choice.is(Json::Type::kObject)) return;
  const Field allowed = choice["allowed_tools"];
  std::vector<std::string> names;
  for (const Field& tool : allowed.is_null() ? std::vector{choice} : allowed["tools"].required().items())
    names.push_back(tool["function"]["name"].required().text());
  intent.chat.tool_choice = allowed.is_null() ? ToolChoice::kRequired : read_tool_choice(allowed["mode"]);
  intent.limit_calls_to(choice, names);
}

// vLLM also takes a schema as text.
void want_any_spelling(const Field& schema, ChatIntent& intent) {
  if (!schema.is(Json::Type::kString)) return intent.want_schema(schema, Strictness::kStrict);
  const Json parsed = parse_json(schema.text(), schema.path());
  intent.want_schema(Field(parsed, std::string(schema.path())), Strictness::kStrict);
}

void read_formats(const Field& body, ChatIntent& intent) {
  const Field format = body["response_format"];
  read_openai_format(format, format.is(Json::Type::kObject) ? format["json_schema"] : Field::absent(), intent);
  for (const char* key : {"json_schema", "guided_json"}) {
    if (!body[key].is_null()) want_any_spelling(body[key], intent);
  }
  for (const auto& [key, value] : body["structured_outputs"].members()) {
    if (value.is_null() || value.value().text == "false") continue;
    if (key != "json" && key != "json_object") fail("{} is not supported; give a schema as json", value.path());
    key == "json" ? want_any_spelling(value, intent) : intent.want_any_object();
  }
}

}  // namespace

void read_openai_format(const Field& format, const Field& holder, ChatIntent& intent) {
  if (format.is_null()) return;
  const Field type = format.is(Json::Type::kString) ? format : format["type"].required();
  if (type.text() == "text") return;
  if (type.text() != "json_object" && type.text() != "json_schema")
    fail("{} is {}; use text, json_object or json_schema", type.path(), quote(type.text()));
  // llama.cpp has the schema beside the type.
  if (format.has("schema") && holder.is_null()) return intent.want_schema(format["schema"], Strictness::kLenient);
  if (type.text() == "json_object") return intent.want_any_object();
  if (holder.is_null()) fail("{}.json_schema is missing; add it, with a schema", format.path());
  // Moonshot's encoder also finds it under its holder's name, or as the holder.
  const bool is_bare = !holder.has("schema") && holder.has("type") && holder["type"].value().text != "json_schema";
  const Field schema =
      is_bare ? holder : holder[holder.has("json_schema") && !holder.has("schema") ? "json_schema" : "schema"];
  intent.want_schema(schema, !is_bare && holder["strict"].flag_or(false) ? Strictness::kStrict : Strictness::kLenient);
}

ChatIntent read_openai_chat(const Field& body, ApiRequest& api_request) {
  refuse_other_outputs(body);
  ChatIntent intent;
  ChatRequest& chat = intent.chat = chat_request_from(body.value(), Spellings::kOfAnyClient, read_client_content);
  chat.tools = intent.declare_openai_tools(body["tools"], false);
  const std::vector<Field> messages = body["messages"].items();
  for (size_t index = 0; index < messages.size(); ++index)
    read_message_extras(messages[index], chat.messages[index], intent);
  chat.continues_last_message =
      body["continue_final_message"].flag_or(false) || messages.back()["partial"].flag_or(false);
  read_thinking_fields(body, chat, api_request);
  read_chosen_tools(body["tool_choice"], intent);
  read_formats(body, intent);
  return intent;
}

}  // namespace millrace

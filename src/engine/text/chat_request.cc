#include "engine/text/chat_request.h"

#include "base/error.h"

namespace millrace {
namespace {

using Type = Json::Type;

// Ids are only compared with each other, so numbers do as well.
std::string read_id(const Field& id) { return id.is(Type::kNumber) ? id.value().text : id.text(); }

ToolCall read_tool_call(const Field& call) {
  if (const Field custom = call["custom"]; !custom.is_null())
    return {read_id(call["id"]), custom["name"].required().text(), arguments_of_text(custom["input"].text())};
  const Field function = call["function"].is_null() ? call : call["function"];
  return {read_id(call["id"]), function["name"].required().text(), read_arguments(function["arguments"])};
}

std::string read_tools(const Field& tools) { return tools.items().empty() ? "" : sorted_compact_json(tools.value()); }

ChatMessage read_message(const Field& field, Spellings spellings, ContentReader read_parts) {
  ChatMessage message{.role = read_role(field["role"], spellings)};
  read_parts(field["content"], message);
  message.name = field[message.role == Role::kTool && field.has("tool") ? "tool" : "name"].text();
  if (message.role == Role::kSystem) message.tools = read_tools(field["tools"]);
  if (message.role == Role::kTool)
    message.tool_call_id = read_id(field[field.has("tool_call_id") ? "tool_call_id" : "id"]);
  if (message.role == Role::kAssistant) {
    for (const char* key : {"reasoning_content", "reasoning"}) {
      if (message.reasoning.empty()) message.reasoning = field[key].text();
    }
    for (const Field& call : field["tool_calls"].items()) message.tool_calls.push_back(read_tool_call(call));
  }
  return message;
}

const Json& schema_in(const Json& json_schema) {
  for (const std::string_view key : {"schema", "json_schema"}) {
    if (const Json* schema = json_schema.find(key)) return *schema;
  }
  return json_schema;
}

void read_response_format(const Field& format, ChatRequest& request) {
  const Field type = format.is(Type::kString) ? format : format["type"];
  if (type.is_null() || type.text() == "text") return;
  if (type.text() == "json_object") {
    request.response_format = ResponseFormat::kJsonObject;
  } else if (type.text() == "json_schema") {
    request.response_format = ResponseFormat::kJsonSchema;
    request.response_schema = sorted_compact_json(schema_in(format.value()["json_schema"]));
  } else {
    fail("{} is {}; use text, json_object or json_schema", type.path(), quote(type.text()));
  }
}

// The template's own options win over reasoning_effort.
void read_thinking(const Field& reasoning_effort, const Field& options, Spellings spellings, ChatRequest& request) {
  const auto set_effort = [&](const Field& effort) {
    set_reasoning_effort(request, spellings == Spellings::kOfAnyClient ? nearest_effort(effort.text()) : effort.text());
  };
  const bool by_effort = reasoning_effort.text() != "none";
  request.thinking = options["thinking"].flag_or(options["enable_thinking"].flag_or(by_effort));
  if (!request.thinking) return;

  const Field thinking_effort = options["thinking_effort"];
  if (!thinking_effort.is_null()) {
    set_effort(thinking_effort);
  } else if (!reasoning_effort.is_null() && by_effort) {
    set_effort(reasoning_effort);
  } else if (options.has("thinking_effort")) {
    request.thinking_effort = std::nullopt;
  }
}

}  // namespace

std::string_view nearest_effort(std::string_view effort) {
  if (effort == "minimal") return "low";
  if (effort == "medium") return "high";
  return effort == "xhigh" ? "max" : effort;
}

Role read_role(const Field& field, Spellings spellings) {
  const std::string& name = field.required().text();
  if (name == "developer" && spellings == Spellings::kOfAnyClient) return Role::kSystem;
  for (const Role role : {Role::kSystem, Role::kUser, Role::kAssistant, Role::kTool}) {
    if (name == name_of(role)) return role;
  }
  fail("{} is {}; use system, user, assistant or tool", field.path(), quote(name));
}

bool is_image_type(std::string_view type) {
  return type == "image" || type == "image_url" || type == "input_image" || type == "computer_screenshot";
}

// OpenAI's two APIs, Anthropic's, Moonshot's encoder and MCP each have a place of their own for the data.
ContentPart image_part(const Field& part) {
  const Json& value = part.value();
  for (const Json* data : {&value, &value["image_url"]["url"], &value["image_url"], &value["source"]["data"],
                           &value["source"]["url"], &value["image"], &value["data"]}) {
    if (data->type == Type::kString) return {data->text, std::string(part.path())};
  }
  return {"", std::string(part.path())};
}

ContentPart read_part(const Field& part) {
  const std::string type = part["type"].required().text();
  if (is_image_type(type)) return image_part(part);
  if (type != "text" && part["text"].is_null()) {
    fail("{} has the type {}, which is not supported; send text or an image", part.path(), quote(type));
  }
  return {part["text"].required().text()};
}

void read_content(const Field& content, ChatMessage& message) {
  if (content.is(Type::kArray)) {
    for (const Field& part : content.items()) message.parts.push_back(read_part(part));
  } else if (content.is(Type::kString) || content.is_null()) {
    message.content = content.text();
  } else {
    content.fail_type("a string or an array of parts");
  }
}

std::string read_arguments(const Field& arguments) {
  if (arguments.is(Type::kObject)) return spaced_json(arguments.value());
  if (!arguments.is(Type::kString) && !arguments.is_null()) arguments.fail_type("a string or an object");
  return arguments.text();
}

std::string arguments_of_text(const std::string& input) {
  return fmt::format(R"({{"input": "{}"}})", escape_json(input));
}

ToolChoice read_tool_choice(const Field& choice) {
  // The format has no words for choosing one tool by name.
  if (choice.is_null() || choice.is(Type::kObject) || choice.text() == "auto") return ToolChoice::kAuto;
  if (choice.text() == "required") return ToolChoice::kRequired;
  if (choice.text() == "none") return ToolChoice::kNone;
  fail("{} is {}; use auto, required or none", choice.path(), quote(choice.text()));
}

ChatRequest chat_request_from(const Json& body, Spellings spellings, ContentReader read_parts) {
  const Field root(body, "");
  ChatRequest request;
  for (const Field& message : root["messages"].required().items())
    request.messages.push_back(read_message(message, spellings, read_parts));
  if (request.messages.empty()) fail("messages is empty; give at least one message");
  request.tools = read_tools(root["tools"]);
  request.tool_choice = read_tool_choice(root["tool_choice"]);
  read_response_format(root["response_format"], request);

  const Field options = root["chat_template_kwargs"];
  read_thinking(root["reasoning_effort"], options, spellings, request);
  request.add_generation_prompt = options["add_generation_prompt"].flag_or(root["add_generation_prompt"].flag_or(true));
  return request;
}

ChatRequest parse_chat_request(std::string_view body) {
  if (body.size() > kMaxChatRequestBytes) {
    fail("the request is larger than the limit of {}; shorten it", format_bytes(kMaxChatRequestBytes));
  }
  return chat_request_from(parse_json(body, "the request"));
}

}  // namespace millrace

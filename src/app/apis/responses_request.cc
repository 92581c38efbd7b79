#include "app/apis/responses_request.h"

#include "app/apis/client_content.h"
#include "app/apis/openai_chat_request.h"
#include "app/apis/stored_response.h"
#include "engine/text/chat_request.h"

namespace millrace {
namespace {

constexpr const char* kToolSearch = "tool_search";

class ResponsesReader {
 public:
  explicit ResponsesReader(ToolOrigins& origins) : origins_(origins) {}

  ChatIntent read(const Field& body, const ServedModel& model) {
    intent_.chat.tools = declare(body["tools"], false);
    if (const std::string instructions = body["instructions"].text(); !instructions.empty())
      messages().push_back({.role = Role::kSystem, .content = instructions});
    EarlierItems earlier(model.store, [this](const Field& item) { read_item(item); });
    const Field previous = body["previous_response_id"];
    if (!previous.is_null()) earlier.visit_up_to(previous.text());
    const Field input = body["input"].required();
    if (input.is(Json::Type::kString)) {
      messages().push_back({.role = Role::kUser, .content = input.text()});
    } else {
      if (input.items().empty() && previous.is_null()) fail("input is empty; give at least one message");
      for (const Field& item : input.items()) earlier.visit(item);
    }
    add_later_tools();
    read_choice(body["tool_choice"]);
    if (const Field effort = body["reasoning"]["effort"]; !effort.is_null())
      set_reasoning_effort(intent_.chat, nearest_effort(effort.text()));
    read_openai_format(body["text"]["format"], body["text"]["format"], intent_);
    return std::move(intent_);
  }

 private:
  std::vector<ChatMessage>& messages() { return intent_.chat.messages; }

  // A group's name is put before a tool's only where two would otherwise have the same.
  std::string name_for_model(const std::string& name, const std::string& group) const {
    const auto plain = origins_.find(name);
    return plain == origins_.end() || plain->second.group == group
               ? name
               : fmt::format("{}.{}", group.empty() ? "functions" : group, name);
  }

  std::string name_for_model(const Field& call) const {
    return name_for_model(call["name"].required().text(), call["namespace"].text());
  }

  Json declare_one(const Field& tool, const Field& group, bool may_replace) {
    static const Json text_parameters =
        parse_json(R"({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})", "");
    const bool searches = tool["type"].text() == kToolSearch;
    const ToolOrigin origin{searches ? kToolSearch : tool["name"].text(), group["name"].text(),
                            tool["type"].text() == "custom", searches};
    const std::string name = name_for_model(origin.name, origin.group);
    Json description = tool["description"].value();
    if (!group.is_null())
      description =
          Json::string(fmt::format("Of {}: {}\n{}", origin.group, group["description"].text(), description.text));
    if (const Field grammar = tool["format"]["definition"]; !grammar.is_null())
      description = Json::string(fmt::format("{}\nThe input must follow this {} grammar:\n{}", description.text,
                                             tool["format"]["syntax"].text(), grammar.text()));
    Json declaration = intent_.declare_tool(
        tool, name, description, origin.takes_text ? Field(text_parameters, "") : tool["parameters"], may_replace);
    origins_[name] = origin;
    return declaration;
  }

  // Tools that OpenAI would run itself are left out.
  std::string declare(const Field& tools, bool may_replace) {
    std::vector<Json> declarations;
    for (const Field& entry : tools.items()) {
      const bool is_group = entry.required()["type"].text() == "namespace";
      if (is_group) entry["name"].required();
      for (const Field& tool : is_group ? entry["tools"].items() : std::vector{entry}) {
        const std::string& type = tool["type"].required().text();
        if (type == "function" || type == "custom" || (type == kToolSearch && tool["execution"].text() == "client"))
          declarations.push_back(declare_one(tool, is_group ? entry : Field::absent(), may_replace));
        if (type == "local_shell" || type == "shell" || type == "apply_patch" || type.starts_with("computer"))
          fail("{} has the type {}, which only OpenAI's models know; declare it as a function", tool.path(),
               quote(type));
      }
    }
    return spell_tools(std::move(declarations));
  }

  void read_choice(const Field& choice) {
    intent_.chat.tool_choice = read_tool_choice(choice);
    if (!choice.is(Json::Type::kObject)) return;
    const bool is_list = choice["type"].text() == "allowed_tools";
    std::vector<std::string> names;
    for (const Field& tool : is_list ? choice["tools"].required().items() : std::vector{choice}) {
      if (!is_list || tool.has("name")) names.push_back(name_for_model(tool));
    }
    intent_.chat.tool_choice = is_list ? read_tool_choice(choice["mode"]) : ToolChoice::kRequired;
    intent_.limit_calls_to(choice, names);
  }

  // One turn's reasoning, text and calls are items of their own. Nothing may come between calls and their results.
  ChatMessage& assistant_turn(bool is_new_text) {
    const bool goes_on = !messages().empty() && messages().back().role == Role::kAssistant &&
                         (!is_new_text || is_after_note_ || !messages().back().tool_calls.empty() ||
                          (messages().back().content.empty() && messages().back().parts.empty()));
    is_after_note_ = false;
    return goes_on ? messages().back() : messages().emplace_back(ChatMessage{.role = Role::kAssistant});
  }

  void add_later_tools() {
    for (std::string& tools : std::exchange(later_tools_, {}))
      messages().push_back({.role = Role::kSystem, .tools = std::move(tools)});
  }

  void read_item(const Field& item) {
    const std::string type = item["type"].text();
    const bool is_result = type == "function_call_output" || type == "custom_tool_call_output";
    const bool is_clients = item.value()["execution"].text == "client";
    if (type.empty() || type == "message") {
      const Role role = read_role(item["role"], Spellings::kOfAnyClient);
      if (role != Role::kAssistant) add_later_tools();
      read_client_content(item["content"],
                          role == Role::kAssistant ? assistant_turn(true) : messages().emplace_back(ChatMessage{role}));
    } else if (type == "reasoning") {
      std::string& reasoning = assistant_turn(true).reasoning;
      for (const Field& part : item[item["content"].items().empty() ? "summary" : "content"].items())
        reasoning += part["text"].text();
    } else if (type == "function_call" || type == "custom_tool_call") {
      assistant_turn(false).tool_calls.push_back(
          {item["call_id"].text(), name_for_model(item),
           type == "function_call" ? read_arguments(item["arguments"]) : arguments_of_text(item["input"].text())});
    } else if (type == "tool_search_call" && is_clients) {
      assistant_turn(false).tool_calls.push_back(
          {item["call_id"].text(), kToolSearch, read_arguments(item["arguments"])});
    } else if (is_result) {
      ChatMessage& result =
          messages().emplace_back(ChatMessage{.role = Role::kTool, .tool_call_id = item["call_id"].text()});
      if (const auto noted = noted_calls_.find(result.tool_call_id); noted != noted_calls_.end())
        result.name = noted->second;
      read_client_content(item["output"], messages().back());
    } else if (type == "tool_search_output" || type == "additional_tools") {
      if (is_clients)
        messages().push_back({.role = Role::kTool,
                              .content = "Any tools that were found are declared next.",
                              .name = kToolSearch,
                              .tool_call_id = item["call_id"].text()});
      if (std::string tools = declare(item["tools"], true); !tools.empty()) later_tools_.push_back(std::move(tools));
      if (!is_awaiting_results()) add_later_tools();
    } else {
      // Between two results, it joins the first.
      (is_awaiting_results() ? messages().back() : assistant_turn(false)).parts.push_back(note_of(item));
      is_after_note_ = true;
      if (item["call_id"].is(Json::Type::kString)) noted_calls_[item["call_id"].text()] = type;
    }
  }

  bool is_awaiting_results() {
    size_t results = 0;
    auto message = messages().rbegin();
    for (; message != messages().rend() && message->role == Role::kTool; ++message) ++results;
    return message != messages().rend() && message->tool_calls.size() > results;
  }

  ToolOrigins& origins_;
  ChatIntent intent_;
  std::vector<std::string> later_tools_;
  std::map<std::string, std::string> noted_calls_;  // The types of those that became notes, by their ids.
  bool is_after_note_ = false;
};

}  // namespace

ApiRequest read_responses_request(const Field& body, const ServedModel& model, ToolOrigins& tools) {
  for (const char* key : {"conversation", "prompt"}) {
    if (!body[key].is_null()) fail("{} is not supported; send the whole input, or previous_response_id", key);
  }
  ApiRequest api_request = read_sampling(body, model);
  if (body["background"].flag_or(false)) {
    if (!api_request.may_be_stored) fail("a background response must be stored; leave out store: false");
    api_request.urgency = Urgency::kUnattended;
  }
  api_request.max_tokens = read_token_limit(body["max_output_tokens"]);
  api_request.stop_texts = read_stop_texts(body["stop"]);
  api_request.ends_after_one_call = !body["parallel_tool_calls"].flag_or(true);
  if (const auto alternatives = body["top_logprobs"].count(0, kMaxTopLogprobs); alternatives > 0U)
    api_request.top_logprobs = alternatives;
  for (const Field& wanted : body["include"].items()) {
    if (wanted.text() == "message.output_text.logprobs")
      api_request.top_logprobs = api_request.top_logprobs.value_or(0);
  }
  ResponsesReader(tools).read(body, model).finish(body, model, api_request);
  return api_request;
}

}  // namespace millrace

// What a chat request of any API asks for: its messages, its tools and the format of its reply.
#pragma once

#include "app/apis/protocol.h"
#include "engine/grammar/reply_format.h"

namespace millrace {

class ChatIntent {
 public:
  ChatRequest chat;

  // Makes a tool callable. `tool` is for messages. A later declaration in the history replaces an earlier one.
  void allow_tool(const Field& tool, const std::string& name, const Field& parameters, bool is_strict,
                  bool may_replace = false);
  // The same, and returns its declaration as the chat format has it, which is OpenAI's.
  Json declare_tool(const Field& tool, const std::string& name, const Json& description, const Field& parameters,
                    bool may_replace = false);
  // For tools that are in that form already. Those that a provider would run itself are left out.
  std::string declare_openai_tools(const Field& tools, bool may_replace);
  bool has_tool(const std::string& name) const { return calls_.contains(name); }
  // Once all tools are declared. The others stay in the prompt, so that its saved state is still of use.
  void limit_calls_to(const Field& choice, const std::vector<std::string>& names);

  void want_schema(const Field& schema, Strictness strictness);
  void want_any_object();

  // With the fields and the defaults of sampling that only chats have.
  void finish(const Field& body, const ServedModel& model, ApiRequest& api_request);

 private:
  void tidy_system_messages();
  std::shared_ptr<ReplyFormat> make_format(const ServedModel& model);

  std::map<std::string, CallFormat> calls_;
  bool has_tools_ = false;
  std::optional<ValueGrammar> answer_;
  RequestKey format_key_{BlobKey()};
};

// As ChatRequest::tools.
std::string spell_tools(std::vector<Json> declarations);

}  // namespace millrace

// POST /v1/chat/completions
#include "server/openai_common.h"
#include "text/chat_request.h"

namespace millrace {
namespace {

using Kind = ReplyEvent::Kind;

void refuse_what_cannot_be_done(const Field& body) {
  if (!body["functions"].items().empty()) fail("functions is not supported; send them as tools");
  for (const Field& modality : body["modalities"].items()) {
    if (modality.text() != "text") fail("{} is {}; ask for text only", modality.path(), quote(modality.text()));
  }
}

Object call_object(const std::string& id, const std::string& name, const std::string& arguments) {
  return {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}};
}

class OpenAiChat final : public ChoicesProtocol {
 public:
  explicit OpenAiChat(const ServedModel& model) : ChoicesProtocol(model, "chatcmpl-", "chat.completion.chunk") {}

  Ask read(const Field& body) override {
    refuse_what_cannot_be_done(body);
    Ask ask = read_shared(body);
    const std::optional<size_t> alternatives = body["top_logprobs"].count(0, kMaxTopLogprobs);
    if (body["logprobs"].flag_or(alternatives > 0U)) ask.top_logprobs = alternatives.value_or(0);
    ask.ends_after_one_call = !body["parallel_tool_calls"].flag_or(true);

    ChatRequest chat = chat_request_from(body.value(), Spellings::kOfAnyClient);
    const Field choice = body["tool_choice"];
    const Field name = choice.is(Json::Type::kObject) ? choice["function"]["name"].required() : Field::absent();
    declare_tools(body["tools"].value().items, name, chat);
    set_chat(chat, model_, ask);
    return ask;
  }

  std::string whole(const Job& job) override {
    Object choices = Object::array();
    for (const Choice& choice : job.choices()) {
      const ChatMessage& reply = choice.message;
      const bool only_calls = reply.content.empty() && !reply.tool_calls.empty();
      Object message = {{"role", "assistant"}, {"content", only_calls ? Object() : Object(reply.content)}};
      if (job.ask().thinks) message["reasoning_content"] = reply.reasoning;
      for (const ToolCall& call : reply.tool_calls)
        message["tool_calls"].push_back(call_object(call.id, call.name, call.arguments));
      choices.push_back({{"index", choices.size()},
                         {"message", message},
                         {"logprobs", logprobs_of(job, choice.scores)},
                         {"finish_reason", finish_reason(choice.ending)}});
    }
    return answer("chat.completion", choices, job);
  }

  std::string begin(const Job& job) override {
    std::string events;
    for (size_t index = 0; index < job.ask().choices(); ++index)
      events += chunk(streamed_choice(index, {{"role", "assistant"}, {"content", ""}}));
    return events;
  }

  std::string add(const Job& job, const Delta& delta) override {
    const ReplyEvent& event = delta.event;
    if (event.kind == Kind::kToolCallEnd) return "";
    if (event.kind == Kind::kReasoning)
      return chunk(streamed_choice(delta.choice, {{"reasoning_content", event.text}}));
    if (event.kind == Kind::kContent)
      return chunk(streamed_choice(delta.choice, {{"content", event.text}}, logprobs_of(job, delta.scores)));
    Object call = event.kind == Kind::kToolCallBegin ? call_object(event.call_id, event.text, "")
                                                     : Object{{"function", {{"arguments", event.text}}}};
    call["index"] = event.call_index;
    return chunk(streamed_choice(delta.choice, {{"tool_calls", Object::array({call})}}));
  }

 private:
  static Object streamed_choice(size_t index, const Object& delta, const Object& logprobs = Object()) {
    return {{"index", index}, {"delta", delta}, {"logprobs", logprobs}, {"finish_reason", nullptr}};
  }

  Object empty_choice(const Job* /*ends*/, size_t index) override { return streamed_choice(index, Object::object()); }

  Object logprobs_of(const Job& job, std::span<const ScoredToken> scores) const {
    return job.ask().top_logprobs ? Object{{"content", logprobs_list(model_.tokenizer, scores)}} : Object();
  }
};

}  // namespace

std::unique_ptr<Protocol> make_openai_chat(const ServedModel& model) { return std::make_unique<OpenAiChat>(model); }

}  // namespace millrace

// POST /v1/chat/completions
#include "app/server/openai_common.h"
#include "engine/text/chat_request.h"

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

  ApiRequest read(const Field& body) override {
    refuse_what_cannot_be_done(body);
    ApiRequest api_request = read_shared(body);
    const std::optional<size_t> alternatives = body["top_logprobs"].count(0, kMaxTopLogprobs);
    if (body["logprobs"].flag_or(alternatives > 0U)) api_request.top_logprobs = alternatives.value_or(0);
    api_request.ends_after_one_call = !body["parallel_tool_calls"].flag_or(true);

    ChatRequest chat = chat_request_from(body.value(), Spellings::kOfAnyClient);
    const Field choice = body["tool_choice"];
    const Field name = choice.is(Json::Type::kObject) ? choice["function"]["name"].required() : Field::absent();
    declare_tools(body["tools"].value().items, name, chat);
    set_chat(chat, model_, api_request);
    return api_request;
  }

  void whole(const Job& job, AnswerWriter& out) override {
    answer("chat.completion", job, out, [&](size_t index) {
      const Choice& choice = job.choices()[index];
      const ChatMessage& reply = choice.message;
      const bool only_calls = reply.content.empty() && !reply.tool_calls.empty();
      Object message = {{"role", "assistant"}, {"content", only_calls ? Object() : Object(reply.content)}};
      if (job.api_request().thinks) message["reasoning_content"] = reply.reasoning;
      for (const ToolCall& call : reply.tool_calls)
        message["tool_calls"].push_back(call_object(call.id, call.name, call.arguments));
      out.value({{"index", index},
                 {"message", std::move(message)},
                 {"logprobs", logprobs_gap(job)},
                 {"finish_reason", finish_reason(choice.ending)}},
                [&](size_t) { write_logprobs(model_.tokenizer, choice.scores, out); });
    });
  }

  void begin(const Job& job, AnswerWriter& out) override {
    for (size_t index = 0; index < job.api_request().choices(); ++index)
      chunk(out, [&] { out.value(streamed_choice(index, {{"role", "assistant"}, {"content", ""}})); });
  }

  void add(const Job& job, const Delta& delta, AnswerWriter& out) override {
    if (delta.event.kind == Kind::kToolCallEnd) return;
    const Object logprobs = delta.event.kind == Kind::kContent ? logprobs_gap(job) : Object();
    chunk(out, [&] {
      out.value(streamed_choice(delta.choice, delta_object(delta.event), logprobs),
                [&](size_t) { write_logprobs(model_.tokenizer, delta.scores, out); });
    });
  }

 private:
  static Object delta_object(const ReplyEvent& event) {
    if (event.kind == Kind::kReasoning) return {{"reasoning_content", event.text}};
    if (event.kind == Kind::kContent) return {{"content", event.text}};
    Object call = event.kind == Kind::kToolCallBegin ? call_object(event.call_id, event.text, "")
                                                     : Object{{"function", {{"arguments", event.text}}}};
    call["index"] = event.call_index;
    return {{"tool_calls", Object::array({call})}};
  }

  static Object streamed_choice(size_t index, const Object& delta, const Object& logprobs = Object()) {
    return {{"index", index}, {"delta", delta}, {"logprobs", logprobs}, {"finish_reason", nullptr}};
  }

  static Object logprobs_gap(const Job& job) {
    return job.api_request().top_logprobs ? Object{{"content", AnswerWriter::gap()}} : Object();
  }

  Object empty_choice(size_t index) const override { return streamed_choice(index, Object::object()); }

  void write_ending(const Job& job, size_t index, AnswerWriter& out) override {
    Object choice = empty_choice(index);
    choice["finish_reason"] = finish_reason(job.choices()[index].ending);
    out.value(choice);
  }
};

}  // namespace

std::unique_ptr<Protocol> make_openai_chat(const ServedModel& model) { return std::make_unique<OpenAiChat>(model); }

}  // namespace millrace

#include "app/apis/openai.h"

#include <algorithm>
#include <utility>

#include "app/apis/openai_chat_request.h"

namespace millrace {
namespace {

Object usage_object(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
          {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}}};
}

// The last is llama.cpp's name.
Field token_limit_in(const Field& body) {
  for (const char* key : {"max_completion_tokens", "max_tokens"}) {
    if (!body[key].is_null()) return body[key];
  }
  return body["n_predict"];
}

Object logprob_object(const Tokenizer& tokenizer, const Logprob& logprob) {
  const std::string_view bytes = bytes_or_none(tokenizer, logprob.token);
  return {{"token", spell_token(tokenizer, logprob.token)},
          {"logprob", logprob.value},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

}  // namespace

std::string_view bytes_or_none(const Tokenizer& tokenizer, TokenId token) {
  return token < tokenizer.vocab_size() ? tokenizer.bytes_of(token) : "";
}

Object progress_object(const PromptProgress& progress) {
  return {{"total", progress.tokens},
          {"cache", progress.cached_tokens},
          {"processed", static_cast<size_t>(progress.done_tokens)},
          {"seconds_left", progress.seconds_left}};
}

Object openai_error(const HttpError& error) {
  const int status = error.status();
  const char* type = status >= 500 ? "server_error" : status == 429 ? "rate_limit_error" : "invalid_request_error";
  return {{"error",
           {{"message", error.what()},
            {"type", type},
            {"param", nullptr},
            {"code", error.code() != nullptr ? Object(error.code()) : Object()}}}};
}

std::string spell_token(const Tokenizer& tokenizer, TokenId token) {
  const std::string_view bytes = bytes_or_none(tokenizer, token);
  if (bytes.empty()) return fmt::format("<|token_{}|>", token);
  if (!find_invalid_utf8(bytes)) return std::string(bytes);
  std::string spelled = "bytes:";
  for (const char byte : bytes) spelled += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return spelled;
}

void write_logprobs(const Tokenizer& tokenizer, std::span<const ScoredToken> scores, AnswerWriter& out) {
  out.list(scores.size(), [&](size_t index) {
    Object token = logprob_object(tokenizer, scores[index].chosen);
    Object& alternatives = token["top_logprobs"] = Object::array();
    for (const Logprob& logprob : scores[index].likeliest) alternatives.push_back(logprob_object(tokenizer, logprob));
    out.value(token);
  });
}

ApiRequest ChoicesProtocol::read_shared(const Field& body) {
  ApiRequest api_request = read_sampling(body, model_);
  api_request.choices_per_prompt = body["n"].count(1, kMaxChoices).value_or(1);
  api_request.max_tokens = read_token_limit(token_limit_in(body));
  if (body["best_of"].count(1) > api_request.choices_per_prompt) millrace::fail("best_of is not supported; use n");
  api_request.stop_texts = read_stop_texts(body["stop"]);
  model_name_ = read_model_name(body, model_);
  streams_usage_ = body["stream_options"]["include_usage"].flag_or(false);
  shows_progress_ = body["return_progress"].flag_or(false);
  return api_request;
}

const char* ChoicesProtocol::finish_reason(Ending ending) {
  return ending == Ending::kLength ? "length" : ending == Ending::kToolCalls ? "tool_calls" : "stop";
}

Object ChoicesProtocol::frame(const char* kind, Object choices) const {
  return {
      {"id", id_}, {"object", kind}, {"created", created_}, {"model", model_name_}, {"choices", std::move(choices)}};
}

void ChoicesProtocol::chunk(AnswerWriter& out, const std::function<void()>& write_choice) const {
  out.data_event(frame(chunk_kind_, Object::array({AnswerWriter::gap()})), [&](size_t) { write_choice(); });
}

void ChoicesProtocol::answer(const char* kind, const Job& job, AnswerWriter& out,
                             const AnswerWriter::Fill& write_choice) const {
  Object value = frame(kind, AnswerWriter::gap());
  value["usage"] = usage_object(job.usage());
  out.value(value, [&](size_t) { out.list(job.choices().size(), write_choice); });
}

void ChoicesProtocol::keep_alive(const std::optional<PromptProgress>& progress, AnswerWriter& out) {
  Object value = frame(chunk_kind_, Object::array({empty_choice(0)}));
  if (progress && shows_progress_) value["prompt_progress"] = progress_object(*progress);
  out.data_event(value);
}

void ChoicesProtocol::end(const Job& job, AnswerWriter& out) {
  for (size_t index = 0; index < job.choices().size(); ++index) chunk(out, [&] { write_ending(job, index, out); });
  if (streams_usage_) {
    Object value = frame(chunk_kind_, Object::array());
    value["usage"] = usage_object(job.usage());
    out.data_event(value);
  }
  out.raw("data: [DONE]\n\n");
}

void ChoicesProtocol::fail(const HttpError& error, AnswerWriter& out) { out.data_event(openai_error(error)); }

// POST /v1/chat/completions

namespace {

using Kind = ReplyEvent::Kind;

Object call_object(const std::string& id, const std::string& name, const std::string& arguments) {
  return {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}};
}

class OpenAiChat final : public ChoicesProtocol {
 public:
  explicit OpenAiChat(const ServedModel& model) : ChoicesProtocol(model, "chatcmpl-", "chat.completion.chunk") {}

  ApiRequest read(const Field& body) override {
    ApiRequest api_request = read_shared(body);
    const std::optional<size_t> alternatives = body["top_logprobs"].count(0, kMaxTopLogprobs);
    if (body["logprobs"].flag_or(alternatives > 0U)) api_request.top_logprobs = alternatives.value_or(0);
    api_request.ends_after_one_call = !body["parallel_tool_calls"].flag_or(true);

    read_openai_chat(body, api_request).finish(body, model_, api_request);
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

// POST /v1/completions

namespace {

// Raw text seldom comes to a stop token.
constexpr size_t kDefaultTokens = 256;

class OpenAiCompletions final : public ChoicesProtocol {
 public:
  explicit OpenAiCompletions(const ServedModel& model) : ChoicesProtocol(model, "cmpl-", "text_completion") {}

  ApiRequest read(const Field& body) override {
    ApiRequest api_request = read_shared(body);

    if (token_limit_in(body).is_null()) api_request.max_tokens = kDefaultTokens;
    for (const char* key : {"response_format", "json_schema", "guided_json", "structured_outputs"}) {
      if (!body[key].is_null() && body[key].value()["type"].text != "text")
        millrace::fail("{} is not supported for raw text; use /v1/chat/completions", key);
    }
    const Field logprobs = body["logprobs"];
    if (!logprobs.is(Json::Type::kBoolean)) api_request.top_logprobs = logprobs.count(0, kMaxTopLogprobs);
    if (logprobs.is(Json::Type::kBoolean) && logprobs.flag_or(false)) api_request.top_logprobs = 0;
    echoes_ = body["echo"].flag_or(false);
    api_request.scores_prompt = echoes_ && api_request.top_logprobs;

    const Field prompt = body["prompt"].required();
    const std::vector<Json>& items = prompt.value().items;
    const bool is_list = !items.empty() && items.front().type != Json::Type::kNumber;
    if (is_list && items.size() * api_request.choices_per_prompt > kMaxChoices)
      millrace::fail("the prompts times n are more than {} choices; send fewer at once", kMaxChoices);
    for (const Field& each : is_list ? prompt.items() : std::vector{prompt})
      api_request.prompts.push_back({read_prompt(each)});
    offsets_.resize(api_request.choices());
    return api_request;
  }

  void whole(const Job& job, AnswerWriter& out) override {
    answer("text_completion", job, out, [&](size_t index) {
      const Choice& choice = job.choices()[index];
      write_piece(job, index, choice.message.content, choice.scores, finish_reason(choice.ending), out);
    });
  }

  void begin(const Job& /*job*/, AnswerWriter& /*out*/) override {}

  void add(const Job& job, const Delta& delta, AnswerWriter& out) override {
    chunk(out, [&] { write_piece(job, delta.choice, delta.event.text, delta.scores, nullptr, out); });
  }

 private:
  enum Gap : size_t { kText, kTokens, kValues, kAlternatives, kOffsets };

  std::vector<TokenId> read_prompt(const Field& prompt) const {
    std::vector<TokenId> ids = prompt.is(Json::Type::kString)
                                   ? model_.tokenizer.encode(prompt.text(), false, model_.context_tokens)
                                   : read_token_ids(prompt, model_.vocab_size);
    ids.shrink_to_fit();
    return ids;
  }

  Object empty_choice(size_t index) const override {
    return {{"index", index}, {"text", ""}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
  }

  void write_ending(const Job& job, size_t index, AnswerWriter& out) override {
    write_piece(job, index, "", {}, finish_reason(job.choices()[index].ending), out);
  }

  Object alternatives_of(const ScoredToken& scored) const {
    Object alternatives = Object::object();
    for (const Logprob& each : scored.likeliest) alternatives[spell_token(model_.tokenizer, each.token)] = each.value;
    alternatives[spell_token(model_.tokenizer, scored.chosen.token)] = scored.chosen.value;
    return alternatives;
  }

  // A token's entry in one of the four lists. A prompt's first token is not `scored`.
  Object entry(size_t list, TokenId token, const ScoredToken* scored, size_t& offset) const {
    if (list == kTokens) return spell_token(model_.tokenizer, token);
    if (list == kOffsets) {
      const std::string_view bytes = bytes_or_none(model_.tokenizer, token);
      const auto begins_character = [](char byte) { return (byte & 0xc0) != 0x80; };
      return std::exchange(offset, offset + std::count_if(bytes.begin(), bytes.end(), begins_character));
    }
    if (scored == nullptr) return nullptr;
    return list == kValues ? Object(scored->chosen.value) : alternatives_of(*scored);
  }

  // A choice's first piece has the echo.
  void write_piece(const Job& job, size_t index, std::string_view text, std::span<const ScoredToken> scores,
                   const Object& reason, AnswerWriter& out) {
    std::span<const TokenId> echo;
    if (echoes_ && !offsets_[index]) echo = job.api_request().prompt_of(index).ids;
    size_t offset = offsets_[index].value_or(0);
    const Object logprobs = {{"tokens", AnswerWriter::gap(kTokens)},
                             {"token_logprobs", AnswerWriter::gap(kValues)},
                             {"top_logprobs", AnswerWriter::gap(kAlternatives)},
                             {"text_offset", AnswerWriter::gap(kOffsets)}};
    const auto fill = [&](size_t gap) {
      if (gap == kText) return out.decoded(model_.tokenizer, echo, text);
      const size_t unscored = echo.empty() ? 0 : 1;
      out.list(unscored + scores.size(), [&](size_t place) {
        const ScoredToken* scored = place < unscored ? nullptr : &scores[place - unscored];
        out.value(entry(gap, scored != nullptr ? scored->chosen.token : echo.front(), scored, offset));
      });
    };
    out.value({{"index", index},
               {"text", AnswerWriter::gap(kText)},
               {"logprobs", job.api_request().top_logprobs ? logprobs : Object()},
               {"finish_reason", reason}},
              fill);
    offsets_[index] = offset;
  }

  bool echoes_ = false;
  std::vector<std::optional<size_t>> offsets_;  // The characters of each choice so far, once it has begun.
};

}  // namespace

std::unique_ptr<Protocol> make_openai_completions(const ServedModel& model) {
  return std::make_unique<OpenAiCompletions>(model);
}

}  // namespace millrace

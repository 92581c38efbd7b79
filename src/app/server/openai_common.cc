#include "app/server/openai_common.h"

namespace millrace {
namespace {

Object usage_object(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
          {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}}};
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
  api_request.max_tokens =
      body[body["max_completion_tokens"].is_null() ? "max_tokens" : "max_completion_tokens"].count(0);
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
  if (progress && shows_progress_) {
    value["prompt_progress"] = {{"total", progress->tokens},
                                {"cache", progress->cached_tokens},
                                {"processed", static_cast<size_t>(progress->done_tokens)},
                                {"seconds_left", progress->seconds_left}};
  }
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

}  // namespace millrace

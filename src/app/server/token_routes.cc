#include "app/server/token_routes.h"

#include <nlohmann/json.hpp>

#include "app/server/anthropic_request.h"
#include "app/server/request_reader.h"

namespace millrace {
namespace {

constexpr std::string_view kBeginning = "[BOS]";
constexpr std::string_view kEnd = "[EOS]";
constexpr size_t kMaxCountedTokens = kMaxJsonValues;

using IdReader = std::function<std::vector<TokenId>(const Field& body)>;
using IdWriter = std::function<void(std::span<const TokenId> ids, AnswerWriter& out)>;

void serve_ids(HttpExchange& exchange, const Tokenizer& tokenizer, RequestMemory& memory, const IdReader& read,
               const IdWriter& write) try {
  RequestMemory::Lease request_memory(memory, RequestMemory::Use::kRequest);
  RequestMemory::Lease answer_memory(memory, RequestMemory::Use::kAnswer);
  std::vector<TokenId> ids;
  read_request(exchange, {kMaxCountedTokens, tokenizer.longest_token_bytes()}, request_memory, [&](const Field& body) {
    ids = read(body);
    if (ids.size() > kMaxCountedTokens) throw PromptTooLong(kMaxCountedTokens);
    answer_memory.hold(AnswerWriter::kMostHeldBytes + ids.capacity() * sizeof(TokenId));
  });
  AnswerWriter out(exchange, AnswerWriter::Form::kJson);
  write(ids, out);
  out.flush();
} catch (const PromptTooLong&) {
  fail("the prompt has more than {} tokens; send it in parts", kMaxCountedTokens);
}

}  // namespace

Object describe_tokenizer() { return {{"bos_token", kBeginning}, {"eos_token", kEnd}}; }

void serve_tokenize(HttpExchange& exchange, const Tokenizer& tokenizer, RequestMemory& memory) {
  // A harness asks for the ids of those two by their spellings alone. Within a text they stay text.
  const auto read = [&](const Field& body) {
    const Field prompt = body["prompt"].required();
    const std::string& text = prompt.text();
    return tokenizer.encode(text, text == kBeginning || text == kEnd, kMaxCountedTokens);
  };
  serve_ids(exchange, tokenizer, memory, read, [](std::span<const TokenId> ids, AnswerWriter& out) {
    out.value({{"count", ids.size()}, {"tokens", AnswerWriter::gap()}},
              [&](size_t) { out.list(ids.size(), [&](size_t index) { out.raw(std::to_string(ids[index])); }); });
  });
}

void serve_detokenize(HttpExchange& exchange, const Tokenizer& tokenizer, RequestMemory& memory) {
  const auto read = [&](const Field& body) {
    return read_token_ids(body["tokens"].required(), tokenizer.vocab_size());
  };
  serve_ids(exchange, tokenizer, memory, read, [&](std::span<const TokenId> ids, AnswerWriter& out) {
    out.value({{"prompt", AnswerWriter::gap()}}, [&](size_t) { out.decoded(tokenizer, ids); });
  });
}

void serve_count_tokens(HttpExchange& exchange, ServedModel model, RequestMemory& memory) {
  model.context_tokens = kMaxCountedTokens;
  const auto read = [&](const Field& body) {
    return std::move(read_anthropic_request(body, model).prompts.front().ids);
  };
  serve_ids(exchange, model.tokenizer, memory, read, [](std::span<const TokenId> ids, AnswerWriter& out) {
    out.value({{"input_tokens", ids.size()}});
  });
}

}  // namespace millrace

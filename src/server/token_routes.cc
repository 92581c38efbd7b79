#include "server/token_routes.h"

#include <nlohmann/json.hpp>

namespace millrace {
namespace {

constexpr std::string_view kBeginning = "[BOS]";
constexpr std::string_view kEnd = "[EOS]";

}  // namespace

Object describe_tokenizer() { return {{"bos_token", kBeginning}, {"eos_token", kEnd}}; }

// A harness asks for the ids of those two by their spellings alone. Within a text they stay text.
Object tokenize_request(const Field& body, const Tokenizer& tokenizer) {
  const std::string text = body["prompt"].required().text();
  const std::vector<TokenId> ids = tokenizer.encode(text, text == kBeginning || text == kEnd);
  if (ids.size() > kMaxJsonValues) fail("prompt has more than {} tokens; send it in parts", kMaxJsonValues);
  return {{"count", ids.size()}, {"tokens", ids}};
}

Object detokenize_request(const Field& body, const Tokenizer& tokenizer) {
  return {{"prompt", tokenizer.decode(read_token_ids(body["tokens"].required(), tokenizer.vocab_size()))}};
}

}  // namespace millrace

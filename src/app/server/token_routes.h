#pragma once

#include "app/server/protocol.h"

// The routes that need only the tokenizer. Those of vLLM spare an evaluation harness a copy of it.
namespace millrace {

Object describe_tokenizer();
void serve_tokenize(HttpExchange& exchange, const Tokenizer& tokenizer, RequestMemory& memory);
void serve_detokenize(HttpExchange& exchange, const Tokenizer& tokenizer, RequestMemory& memory);
// Anthropic's. Clients count a prompt to learn whether it fits, so it may be longer than the context.
void serve_count_tokens(HttpExchange& exchange, ServedModel model, RequestMemory& memory);

}  // namespace millrace

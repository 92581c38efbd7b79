#pragma once

#include "server/protocol.h"

// vLLM's routes for the tokenizer, which spare an evaluation harness a copy of it.
namespace millrace {

Object describe_tokenizer();
Object tokenize_request(const Field& body, const Tokenizer& tokenizer);
Object detokenize_request(const Field& body, const Tokenizer& tokenizer);

}  // namespace millrace

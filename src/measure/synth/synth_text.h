#pragma once

#include <cstddef>
#include <string>

#include "base/token.h"
#include "storage/checkpoint/config.h"

// The text files of a synthetic checkpoint.
namespace millrace {

std::string format_config(const ModelConfig& config);
std::string format_generation_config(const ModelConfig& config);

// These need a vocabulary of at least kMinTokenizerVocabSize.
std::string format_tiktoken_model(size_t vocab_size);
std::string format_tokenizer_config(size_t vocab_size);
TokenId end_of_message_token(size_t vocab_size);

}  // namespace millrace

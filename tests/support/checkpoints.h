#pragma once

#include <string>
#include <vector>

#include "base/random.h"
#include "storage/checkpoint/config.h"
#include "support/tables.h"

// Checkpoints to run, and what some of them must give.
namespace millrace {

using Tokens = std::vector<TokenId>;

// A tensor of NAME.expected.safetensors: what Moonshot's code computed for the golden checkpoint NAME.
Table golden_table(const std::string& name, const std::string& tensor);
std::vector<uint32_t> golden_integers(const std::string& name, const std::string& tensor);

// The released structure at small widths, with 512 tokens.
ModelConfig narrow_config(size_t layers, size_t experts);
// Small sizes that are no multiple of anything, save where MXFP4 needs it. Both kinds of attention occur.
ModelConfig random_config(Random& random);

Tokens random_tokens(Random& random, const ModelConfig& config, size_t count);

}  // namespace millrace

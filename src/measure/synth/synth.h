#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

#include "base/progress.h"
#include "storage/checkpoint/config.h"

namespace millrace {

// 256 single bytes and 256 special tokens.
inline constexpr size_t kMinTokenizerVocabSize = 512;

struct SynthOptions {
  ModelConfig config;
  uint64_t seed = 0;
  bool sparse = false;  // Leaves the tensors' bytes as holes, which read as zeros.
};

// Writes a random checkpoint in the released layout, with a tokenizer if the vocabulary has room for one. The same
// options give the same bytes. `folder` must be new, empty or unchanged output of this function, which is replaced.
// config.json appears last, so that an interrupted run leaves nothing that opens.
void synthesize_checkpoint(const std::filesystem::path& folder, const SynthOptions& options,
                           const ByteProgress& progress = {});

// Whether synthesize_checkpoint() has written to this folder.
bool is_synthetic(const std::filesystem::path& folder);

// `base` with other counts, the released pattern of attention kinds, and the generated tokenizer's stop token.
ModelConfig resized_config(ModelConfig base, size_t layers, size_t experts, size_t vocab_size);

}  // namespace millrace

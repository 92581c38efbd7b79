// Checkpoints with K3's layout and random weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "base/progress.h"
#include "base/token.h"
#include "base/units.h"
#include "storage/checkpoint/config.h"
#include "storage/checkpoint/layout.h"

namespace millrace {

// One shard, laid out as the release would.
struct ShardPlan {
  std::string file_name;
  std::string header;               // With its length in front and its padding behind.
  std::vector<TensorSpec> tensors;  // In file order, with no gaps.
  uint64_t data_bytes = 0;
};

// One for each layer and one for the outer tensors. A released config adds the two vision shards by itself.
size_t planned_shard_count(const ModelConfig& config, bool adds_tower = false);
ShardPlan plan_shard(const ModelConfig& config, size_t shard, bool adds_tower = false);

// 256 single bytes and 256 special tokens.
inline constexpr size_t kMinTokenizerVocabSize = 512;

struct SynthOptions {
  ModelConfig config;
  uint64_t seed = 0;
  bool sparse = false;      // Leaves the tensors' bytes as holes, which read as zeros.
  bool adds_tower = false;  // The released one.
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

std::string format_config(const ModelConfig& config, bool has_tower = false);
std::string format_preprocessor_config(const ModelConfig& config);
std::string format_generation_config(const ModelConfig& config);

// These need a vocabulary of at least kMinTokenizerVocabSize.
std::string format_tiktoken_model(size_t vocab_size);
std::string format_tokenizer_config(size_t vocab_size);
TokenId end_of_message_token(size_t vocab_size);

// Each piece of a tensor has its own random stream, so pieces can be made in any order.
inline constexpr uint64_t kSynthPieceBytes = kMiB;

// Fills `bytes` with the piece of a random tensor that starts at `offset`, a multiple of kSynthPieceBytes.
void generate_weights(const ModelConfig& config, uint64_t seed, const TensorSpec& tensor, uint64_t offset,
                      std::span<std::byte> bytes);

}  // namespace millrace

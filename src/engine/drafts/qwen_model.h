// Qwen3, a small model that drafts for raw text.
#pragma once

#include <cstdint>
#include <filesystem>

#include "base/token.h"
#include "engine/drafts/dense_layers.h"

namespace millrace {

struct QwenConfig {
  size_t hidden_width = 0;
  size_t inner_width = 0;
  size_t layers = 0;
  size_t heads = 0;
  size_t key_heads = 0;
  size_t head_width = 0;
  size_t vocab_size = 0;
  float norm_epsilon = 0;
  double rope_theta = 0;

  uint64_t weight_bytes() const;
};

QwenConfig read_qwen_config(const std::filesystem::path& folder);

// Qwen3, with a cache for one text.
class QwenModel {
 public:
  static constexpr size_t kMaxTokens = 1024;

  QwenModel(const QwenConfig& config, Backend& backend, const TensorReader& read, const LoadedBytes& on_loaded);

  // All that it takes of the backend's memory.
  static uint64_t memory_bytes(const QwenConfig& config);

  // For the token after these. Only what differs from the last call's tokens is computed.
  std::vector<float> next_logits(std::span<const TokenId> tokens);

 private:
  struct QwenLayer {
    const float* input_norm = nullptr;
    RotatedHeads query;
    RotatedHeads key;
    Matrix value;
    Matrix output;
    SiluBranch feed_forward;
  };

  QwenLayer load_layer(const std::string& prefix);
  AttentionWeights make_group_attention();
  std::span<float* const> pages_of(size_t layer, size_t key_head) const;
  // Leaves the last layer's output in `hidden`.
  void take_in(std::span<const TokenId> tokens, Rows hidden, Workspace workspace);
  void attend(size_t layer, Rows hidden, Rows turns, Workspace workspace);

  QwenConfig config_;
  Backend& backend_;
  DraftWeights weights_;
  std::vector<double> frequencies_;
  Matrix embedding_;  // Also the head.
  const float* final_norm_;
  std::vector<QwenLayer> layers_;
  AttentionWeights group_attention_;  // For the query heads that share a key.

  std::unique_ptr<Buffer> workspace_;
  std::unique_ptr<Buffer> cache_;
  std::vector<float*> pages_;
  std::vector<TokenId> cached_tokens_;
};

}  // namespace millrace

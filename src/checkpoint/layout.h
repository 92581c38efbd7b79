#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"

// The names, types and shapes of the tensors that a config implies.
namespace millrace {

enum class TensorType : uint8_t { kF32, kBf16, kU8 };

inline constexpr std::string_view kHeadTensor = "language_model.lm_head.weight";
inline constexpr std::string_view kEmbeddingTensor = "language_model.model.embed_tokens.weight";

// "norm.weight" gives "language_model.model.norm.weight".
std::string model_tensor_name(std::string_view suffix);
// (3, "input_layernorm.weight") gives "language_model.model.layers.3.input_layernorm.weight".
std::string layer_tensor_name(size_t layer, std::string_view suffix);

// One MXFP4 matrix of an expert. Offsets count from the expert's first byte.
struct ExpertMatrixLayout {
  size_t rows = 0;
  size_t columns = 0;
  size_t codes_offset = 0;
  size_t scales_offset = 0;
};

// A routed expert's six tensors, which lie together in a shard.
struct ExpertLayout {
  ExpertMatrixLayout gate;  // w1
  ExpertMatrixLayout down;  // w2
  ExpertMatrixLayout up;    // w3
  size_t size_bytes = 0;
};

ExpertLayout expert_layout(const MoeConfig& moe);

}  // namespace millrace

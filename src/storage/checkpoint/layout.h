#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "storage/checkpoint/config.h"
#include "storage/checkpoint/vision_config.h"

// The names, types and shapes of the tensors that a config implies.
namespace millrace {

enum class TensorType : uint8_t { kF32, kBf16, kU8 };

size_t element_bytes(TensorType type);
// As a safetensors header spells it.
std::string_view dtype_name(TensorType type);

enum class TensorRole : uint8_t {
  kMatrix,
  kEmbedding,
  kNorm,
  kNormBias,
  kMixQuery,  // *_res_proj
  kRouterBias,
  kConv,
  kDecayRate,  // A_log: one value for each head, then padding
  kDecayBias,  // dt_bias
  kExpertCodes,
  kExpertScales,
};

// A tensor as the release stores it.
struct TensorSpec {
  std::string name;
  TensorRole role = TensorRole::kMatrix;
  TensorType type = TensorType::kBf16;
  std::vector<size_t> shape;

  uint64_t size_bytes() const;
};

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

// A layer's tensors, less its routed experts.
std::vector<TensorSpec> layer_tensors(const ModelConfig& config, size_t layer);
// The head, the embedding and the final norms.
std::vector<TensorSpec> outer_tensors(const ModelConfig& config);

// The vision tower's, in the groups in which it uses them.
std::vector<TensorSpec> patch_embedding_tensors(const TowerConfig& tower);
std::vector<TensorSpec> tower_block_tensors(const TowerConfig& tower, size_t block);
// The tower's last norm comes first.
std::vector<TensorSpec> projector_tensors(const TowerConfig& tower);
std::vector<TensorSpec> all_tower_tensors(const TowerConfig& tower);

inline constexpr size_t kTensorsPerExpert = 6;
// In file order, and named by suffix alone: "w1.weight_packed".
std::array<TensorSpec, kTensorsPerExpert> expert_tensors(const MoeConfig& moe);
std::string expert_tensor_name(size_t layer, size_t expert, std::string_view suffix);

struct ExpertTensorName {
  size_t layer = 0;
  size_t expert = 0;
  std::string_view suffix;
};

// The inverse of expert_tensor_name.
std::optional<ExpertTensorName> parse_expert_tensor_name(std::string_view name);

}  // namespace millrace

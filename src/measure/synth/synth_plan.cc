#include "measure/synth/synth_plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <tuple>

#include "base/units.h"
#include "storage/checkpoint/model_folder.h"

namespace millrace {
namespace {

// Millrace ignores vision tensors, so they have no config: these are the release's sizes.
constexpr size_t kVisionBlocks = 27;
constexpr size_t kVisionWidth = 1024;
constexpr size_t kVisionAttentionWidth = 1536;
constexpr size_t kVisionInnerWidth = 4096;

TensorSpec vision_tensor(const std::string& name, std::vector<size_t> shape) {
  const TensorRole role = shape.size() == 1 ? TensorRole::kNorm : TensorRole::kMatrix;
  return {name + ".weight", role, TensorType::kBf16, std::move(shape)};
}

std::vector<TensorSpec> projector_tensors(size_t hidden_width) {
  return {vision_tensor("mm_projector.proj.0", {kVisionInnerWidth, kVisionInnerWidth}),
          vision_tensor("mm_projector.proj.2", {hidden_width, kVisionInnerWidth}),
          vision_tensor("mm_projector.post_norm", {hidden_width})};
}

std::vector<TensorSpec> tower_tensors() {
  std::vector<TensorSpec> tensors = {vision_tensor("vision_tower.patch_embed.proj", {kVisionWidth, 3, 14, 14}),
                                     vision_tensor("vision_tower.patch_embed.pos_emb", {64, 64, kVisionWidth}),
                                     vision_tensor("vision_tower.encoder.final_layernorm", {kVisionWidth})};
  for (size_t block = 0; block < kVisionBlocks; ++block) {
    const auto add = [&](const char* name, std::vector<size_t> shape) {
      tensors.push_back(vision_tensor(fmt::format("vision_tower.encoder.blocks.{}.{}", block, name), std::move(shape)));
    };
    add("norm0", {kVisionWidth});
    add("norm1", {kVisionWidth});
    add("wqkv", {3 * kVisionAttentionWidth, kVisionWidth});
    add("wo", {kVisionWidth, kVisionAttentionWidth});
    add("mlp.fc0", {kVisionInnerWidth, kVisionWidth});
    add("mlp.fc1", {kVisionWidth, kVisionInnerWidth});
  }
  return tensors;
}

std::vector<TensorSpec> shard_tensors(const ModelConfig& config, size_t shard) {
  if (shard == config.layers()) return outer_tensors(config);
  if (shard == config.layers() + 1) return projector_tensors(config.hidden_width);
  if (shard == config.layers() + 2) return tower_tensors();
  std::vector<TensorSpec> tensors = layer_tensors(config, shard);
  if (shard < config.dense_layers) return tensors;
  const auto parts = expert_tensors(config.moe);
  for (size_t expert = 0; expert < config.moe.experts; ++expert) {
    for (const TensorSpec& part : parts) {
      tensors.push_back({expert_tensor_name(shard, expert, part.name), part.role, part.type, part.shape});
    }
  }
  return tensors;
}

}  // namespace

size_t planned_shard_count(const ModelConfig& config) {
  return config.layers() + (config == released_config() ? 3 : 1);
}

ShardPlan plan_shard(const ModelConfig& config, size_t shard) {
  ShardPlan plan{.file_name = shard_file_name(shard + 1, planned_shard_count(config)),
                 .tensors = shard_tensors(config, shard)};
  // F32, then BF16, then U8, each by name.
  std::sort(plan.tensors.begin(), plan.tensors.end(), [](const TensorSpec& left, const TensorSpec& right) {
    return std::tie(left.type, left.name) < std::tie(right.type, right.name);
  });

  plan.header = std::string(sizeof(uint64_t), '\0') + '{';
  for (const TensorSpec& tensor : plan.tensors) {
    const uint64_t begin = plan.data_bytes;
    plan.data_bytes += tensor.size_bytes();
    fmt::format_to(std::back_inserter(plan.header), R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}},)",
                   tensor.name, dtype_name(tensor.type), fmt::join(tensor.shape, ","), begin, plan.data_bytes);
  }
  plan.header.back() = '}';
  plan.header.resize(round_up(plan.header.size(), sizeof(uint64_t)), ' ');
  const uint64_t json_bytes = plan.header.size() - sizeof(uint64_t);
  std::memcpy(plan.header.data(), &json_bytes, sizeof json_bytes);
  return plan;
}

}  // namespace millrace

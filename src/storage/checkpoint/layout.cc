#include "storage/checkpoint/layout.h"

#include <fmt/format.h>

#include <charconv>
#include <utility>

#include "base/units.h"

namespace millrace {
namespace {

constexpr std::string_view kLayersPrefix = "language_model.model.layers.";
constexpr std::string_view kExpertsPrefix = "block_sparse_moe.experts.";

// The release pads A_log from 96 values to 128.
constexpr size_t kDecayRateMultiple = 128;

// Appends tensors whose names share a prefix.
class TensorList {
 public:
  TensorList(std::vector<TensorSpec>& tensors, std::string prefix) : tensors_(tensors), prefix_(std::move(prefix)) {}

  TensorList under(const std::string& name) const { return {tensors_, prefix_ + name + "."}; }

  void add(const std::string& name, TensorRole role, TensorType type, std::vector<size_t> shape) const {
    tensors_.push_back({prefix_ + name, role, type, std::move(shape)});
  }
  void matrix(const std::string& name, size_t rows, size_t columns) const {
    add(name + ".weight", TensorRole::kMatrix, TensorType::kBf16, {rows, columns});
  }
  void norm(const std::string& name, size_t width, TensorType type = TensorType::kBf16) const {
    add(name + ".weight", TensorRole::kNorm, type, {width});
  }
  void mix(const std::string& name, size_t width) const {
    norm(name + "_norm", width);
    add(name + "_proj.weight", TensorRole::kMixQuery, TensorType::kBf16, {1, width});
  }
  void glu(size_t width, size_t inner_width) const {
    matrix("gate_proj", inner_width, width);
    matrix("up_proj", inner_width, width);
    matrix("down_proj", width, inner_width);
  }

 private:
  std::vector<TensorSpec>& tensors_;
  std::string prefix_;
};

void add_kda(const TensorList& list, size_t hidden_width, const KdaConfig& kda) {
  for (const std::string stream : {"q", "k", "v"}) {
    list.matrix(stream + "_proj", kda.width(), hidden_width);
    list.add(stream + "_conv1d.weight", TensorRole::kConv, TensorType::kF32, {kda.width(), 1, kda.conv_taps});
  }
  list.add("A_log", TensorRole::kDecayRate, TensorType::kF32, {round_up(kda.heads, kDecayRateMultiple)});
  list.add("dt_bias", TensorRole::kDecayBias, TensorType::kF32, {kda.width()});
  list.matrix("f_a_proj", kda.head_width, hidden_width);
  list.matrix("f_b_proj", kda.width(), kda.head_width);
  list.matrix("b_proj", kda.heads, hidden_width);
  list.matrix("g_proj", kda.width(), hidden_width);
  list.norm("o_norm", kda.head_width, TensorType::kF32);
  list.matrix("o_proj", hidden_width, kda.width());
}

void add_mla(const TensorList& list, size_t hidden_width, const MlaConfig& mla) {
  list.matrix("q_a_proj", mla.query_rank, hidden_width);
  list.norm("q_a_layernorm", mla.query_rank);
  list.matrix("q_b_proj", mla.heads * (mla.key_width + mla.shared_key_width), mla.query_rank);
  list.matrix("kv_a_proj_with_mqa", mla.latent_width + mla.shared_key_width, hidden_width);
  list.norm("kv_a_layernorm", mla.latent_width);
  list.matrix("kv_b_proj", mla.heads * (mla.key_width + mla.value_width), mla.latent_width);
  list.matrix("g_proj", mla.heads * mla.value_width, hidden_width);
  list.matrix("o_proj", hidden_width, mla.heads * mla.value_width);
}

void add_indexer(const TensorList& list, const ModelConfig& config, const IndexerConfig& indexer) {
  list.matrix("wq_b", indexer.heads * indexer.head_width, config.mla.query_rank);
  list.matrix("wk", indexer.head_width, config.hidden_width);
  list.matrix("weights_proj", indexer.heads, config.hidden_width);
  list.norm("k_norm", indexer.head_width);
  list.add("k_norm.bias", TensorRole::kNormBias, TensorType::kBf16, {indexer.head_width});
}

void add_moe(const TensorList& list, size_t hidden_width, const MoeConfig& moe) {
  list.matrix("gate", moe.experts, hidden_width);
  list.add("gate.e_score_correction_bias", TensorRole::kRouterBias, TensorType::kF32, {moe.experts});
  list.matrix("routed_expert_down_proj", moe.latent_width, hidden_width);
  list.norm("routed_expert_norm", moe.latent_width);
  list.matrix("routed_expert_up_proj", hidden_width, moe.latent_width);
  list.under("shared_experts").glu(hidden_width, moe.shared_experts * moe.inner_width);
}

// Takes `prefix`, a number without leading zeros and a dot off the front of `text`.
bool take_numbered(std::string_view& text, std::string_view prefix, size_t& number) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const auto digits = static_cast<size_t>(end - text.data());
  if (error != std::errc() || (digits > 1 && text[0] == '0') || !text.substr(digits).starts_with('.')) return false;
  text.remove_prefix(digits + 1);
  return true;
}

}  // namespace

size_t element_bytes(TensorType type) { return type == TensorType::kF32 ? 4 : type == TensorType::kBf16 ? 2 : 1; }

std::string_view dtype_name(TensorType type) {
  return type == TensorType::kF32 ? "F32" : type == TensorType::kBf16 ? "BF16" : "U8";
}

uint64_t TensorSpec::size_bytes() const {
  uint64_t bytes = element_bytes(type);
  for (const size_t length : shape) bytes *= length;
  return bytes;
}

std::string model_tensor_name(std::string_view suffix) { return fmt::format("language_model.model.{}", suffix); }

std::string layer_tensor_name(size_t layer, std::string_view suffix) {
  return fmt::format("{}{}.{}", kLayersPrefix, layer, suffix);
}

std::string expert_tensor_name(size_t layer, size_t expert, std::string_view suffix) {
  return fmt::format("{}{}.{}{}.{}", kLayersPrefix, layer, kExpertsPrefix, expert, suffix);
}

std::optional<ExpertTensorName> parse_expert_tensor_name(std::string_view name) {
  ExpertTensorName parsed{.suffix = name};
  if (!take_numbered(parsed.suffix, kLayersPrefix, parsed.layer)) return std::nullopt;
  if (!take_numbered(parsed.suffix, kExpertsPrefix, parsed.expert)) return std::nullopt;
  return parsed;
}

ExpertLayout expert_layout(const MoeConfig& moe) {
  ExpertLayout layout;
  const auto place = [&](size_t rows, size_t columns) {
    const ExpertMatrixLayout matrix{rows, columns, layout.size_bytes, layout.size_bytes + rows * columns / 2};
    layout.size_bytes = matrix.scales_offset + rows * columns / kColumnsPerScale;
    return matrix;
  };
  layout.gate = place(moe.inner_width, moe.latent_width);
  layout.down = place(moe.latent_width, moe.inner_width);
  layout.up = place(moe.inner_width, moe.latent_width);
  return layout;
}

std::array<TensorSpec, kTensorsPerExpert> expert_tensors(const MoeConfig& moe) {
  const ExpertLayout layout = expert_layout(moe);
  const auto codes = [](const char* name, const ExpertMatrixLayout& matrix) {
    return TensorSpec{name, TensorRole::kExpertCodes, TensorType::kU8, {matrix.rows, matrix.columns / 2}};
  };
  const auto scales = [](const char* name, const ExpertMatrixLayout& matrix) {
    return TensorSpec{
        name, TensorRole::kExpertScales, TensorType::kU8, {matrix.rows, matrix.columns / kColumnsPerScale}};
  };
  return {codes("w1.weight_packed", layout.gate), scales("w1.weight_scale", layout.gate),
          codes("w2.weight_packed", layout.down), scales("w2.weight_scale", layout.down),
          codes("w3.weight_packed", layout.up),   scales("w3.weight_scale", layout.up)};
}

std::vector<TensorSpec> layer_tensors(const ModelConfig& config, size_t layer) {
  std::vector<TensorSpec> tensors;
  const TensorList list(tensors, layer_tensor_name(layer, ""));
  list.mix("self_attention_res", config.hidden_width);
  list.norm("input_layernorm", config.hidden_width);
  if (config.attention.at(layer) == AttentionKind::kKda) {
    add_kda(list.under("self_attn"), config.hidden_width, config.kda);
  } else {
    add_mla(list.under("self_attn"), config.hidden_width, config.mla);
    if (config.indexer) add_indexer(list.under("self_attn.indexer"), config, *config.indexer);
  }
  list.mix("mlp_res", config.hidden_width);
  list.norm("post_attention_layernorm", config.hidden_width);
  if (layer < config.dense_layers) {
    list.under("mlp").glu(config.hidden_width, config.dense_inner_width);
  } else {
    add_moe(list.under("block_sparse_moe"), config.hidden_width, config.moe);
  }
  return tensors;
}

std::vector<TensorSpec> outer_tensors(const ModelConfig& config) {
  const std::vector<size_t> table = {config.vocab_size, config.hidden_width};
  std::vector<TensorSpec> tensors = {{std::string(kHeadTensor), TensorRole::kMatrix, TensorType::kBf16, table},
                                     {std::string(kEmbeddingTensor), TensorRole::kEmbedding, TensorType::kBf16, table}};
  const TensorList list(tensors, model_tensor_name(""));
  list.mix("output_attn_res", config.hidden_width);
  list.norm("norm", config.hidden_width);
  return tensors;
}

std::vector<TensorSpec> patch_embedding_tensors(const TowerConfig& tower) {
  std::vector<TensorSpec> tensors;
  const TensorList list(tensors, "vision_tower.patch_embed.");
  list.add("proj.weight", TensorRole::kMatrix, TensorType::kBf16,
           {tower.width, kColours, tower.patch_pixels, tower.patch_pixels});
  list.add("pos_emb.weight", TensorRole::kEmbedding, TensorType::kBf16,
           {tower.table_rows, tower.table_columns, tower.width});
  return tensors;
}

std::vector<TensorSpec> tower_block_tensors(const TowerConfig& tower, size_t block) {
  std::vector<TensorSpec> tensors;
  const TensorList list(tensors, fmt::format("vision_tower.encoder.blocks.{}.", block));
  list.norm("norm0", tower.width);
  list.matrix("wqkv", 3 * tower.attention_width, tower.width);
  list.matrix("wo", tower.width, tower.attention_width);
  list.norm("norm1", tower.width);
  list.matrix("mlp.fc0", tower.inner_width, tower.width);
  list.matrix("mlp.fc1", tower.width, tower.inner_width);
  return tensors;
}

std::vector<TensorSpec> projector_tensors(const TowerConfig& tower) {
  std::vector<TensorSpec> tensors;
  TensorList(tensors, "vision_tower.encoder.").norm("final_layernorm", tower.width);
  const TensorList list(tensors, "mm_projector.");
  list.matrix("proj.0", tower.merged_width(), tower.merged_width());
  list.matrix("proj.2", tower.output_width, tower.merged_width());
  list.norm("post_norm", tower.output_width);
  return tensors;
}

std::vector<TensorSpec> all_tower_tensors(const TowerConfig& tower) {
  std::vector<TensorSpec> tensors = patch_embedding_tensors(tower);
  for (size_t block = 0; block <= tower.blocks; ++block) {
    const auto more = block < tower.blocks ? tower_block_tensors(tower, block) : projector_tensors(tower);
    tensors.insert(tensors.end(), more.begin(), more.end());
  }
  return tensors;
}

}  // namespace millrace

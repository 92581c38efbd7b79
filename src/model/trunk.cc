#include "model/trunk.h"

#include <cstring>

#include "base/floats.h"
#include "compute/arithmetic.h"

namespace millrace {
namespace {

class TrunkLoader {
 public:
  TrunkLoader(const ModelConfig& config, Executor& executor) : config_(config), executor_(executor) {}

  Trunk load(const ByteProgress& progress) {
    for (size_t layer = 0; layer < config_.layers(); ++layer) {
      prefix_ = layer_tensor_name(layer, "");
      Layer& weights = trunk_.layers.emplace_back();
      weights.attention_input = branch_input("self_attention_res", "input_layernorm");
      weights.feed_forward_input = branch_input("mlp_res", "post_attention_layernorm");
      if (layer < config_.dense_layers) {
        weights.feed_forward = glu("mlp.");
      } else {
        weights.feed_forward = moe();
      }
      prefix_ += "self_attn.";
      if (config_.attention[layer] == AttentionKind::kKda) {
        weights.attention = kda();
      } else {
        weights.attention = mla();
      }
    }
    prefix_ = model_tensor_name("");
    trunk_.head_input = branch_input("output_attn_res", "norm");
    trunk_.head = executor_.wide_matrix(std::string(kHeadTensor));
    executor_.load(progress);
    return std::move(trunk_);
  }

 private:
  BranchInput branch_input(const std::string& mix, const std::string& norm) {
    std::vector<float> query = read_floats(mix + "_proj.weight");
    const std::vector<float> mix_norm = read_floats(mix + "_norm.weight");
    for (size_t index = 0; index < query.size(); ++index) query[index] *= mix_norm[index];
    return {upload(query), floats(norm + ".weight")};
  }

  GluBranch glu(const std::string& name) {
    return {wide(name + "gate_proj"), wide(name + "up_proj"), wide(name + "down_proj")};
  }

  MoeBranch moe() {
    const std::string name = "block_sparse_moe.";
    return {.router = matrix(name + "gate"),
            .routing = {floats(name + "gate.e_score_correction_bias"), config_.moe.experts_per_token,
                        config_.moe.scaling_factor},
            .latent_down = wide(name + "routed_expert_down_proj"),
            .latent_norm = floats(name + "routed_expert_norm.weight"),
            .latent_up = wide(name + "routed_expert_up_proj"),
            .shared = glu(name + "shared_experts.")};
  }

  KdaBranch kda() {
    const KdaConfig& sizes = config_.kda;
    // A_log is per head; the values after the last head are padding.
    std::vector<float> decay_rate = read_floats("A_log");
    decay_rate.resize(sizes.heads);
    for (float& rate : decay_rate) rate = arithmetic::exp(rate);
    return {.query = wide("q_proj"),
            .key = wide("k_proj"),
            .value = wide("v_proj"),
            .decay_down = matrix("f_a_proj"),
            .decay_up = matrix("f_b_proj"),
            .update_rate = matrix("b_proj"),
            .recurrence = {sizes.heads, sizes.head_width, sizes.conv_taps, sizes.gate_lower_bound,
                           upload(conv_by_tap()), floats("dt_bias"), upload(decay_rate)},
            .head_norm = floats("o_norm.weight"),
            .output_gate = wide("g_proj"),
            .output = wide("o_proj")};
  }

  std::vector<float> conv_by_tap() {
    const size_t taps = config_.kda.conv_taps;
    const size_t channels = 3 * config_.kda.width();
    std::vector<float> by_tap(taps * channels);
    size_t index = 0;
    for (const char* name : {"q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"}) {
      for (const float weight : read_floats(name)) {
        by_tap[index % taps * channels + index / taps] = weight;
        ++index;
      }
    }
    return by_tap;
  }

  MlaBranch mla() {
    const MlaConfig& sizes = config_.mla;
    return {.query_down = wide("q_a_proj"),
            .query_norm = floats("q_a_layernorm.weight"),
            .query_up = wide("q_b_proj"),
            .entry = matrix("kv_a_proj_with_mqa"),
            .latent_norm = floats("kv_a_layernorm.weight"),
            .attention = {sizes.heads, sizes.key_width, sizes.shared_key_width, sizes.value_width, matrix("kv_b_proj")},
            .output_gate = wide("g_proj"),
            .output = wide("o_proj"),
            .indexer = indexer()};
  }

  std::optional<Indexer> indexer() {
    if (!config_.indexer) return std::nullopt;
    return Indexer{.query_up = matrix("indexer.wq_b"),
                   .head_weights = matrix("indexer.weights_proj"),
                   .key = matrix("indexer.wk"),
                   .centring = centring(config_.indexer->head_width),
                   .key_norm = floats("indexer.k_norm.weight"),
                   .key_bias = floats("indexer.k_norm.bias"),
                   .key_cache = config_.layers() + indexers_++};
  }

  Matrix centring(size_t width) {
    if (!trunk_.centring) {
      std::vector<float> values(width * width, -1 / static_cast<float>(width));
      for (size_t row = 0; row < width; ++row) values[row * width + row] += 1;
      trunk_.centring = executor_.backend().allocate(values.size() * sizeof(float));
      executor_.backend().upload(std::as_bytes(std::span(values)), trunk_.centring->address());
    }
    return {WeightFormat::kF32, width, width, trunk_.centring->address()};
  }

  WideMatrix wide(const std::string& name) { return executor_.wide_matrix(prefix_ + name + ".weight"); }
  Matrix matrix(const std::string& name) { return executor_.narrow_matrix(prefix_ + name + ".weight"); }
  std::vector<float> read_floats(const std::string& name) { return executor_.read_floats(prefix_ + name); }
  const float* floats(const std::string& name) { return upload(read_floats(name)); }
  const float* upload(const std::vector<float>& values) { return executor_.keep_floats(values); }

  const ModelConfig& config_;
  Executor& executor_;
  std::string prefix_;  // Of the names being loaded.
  size_t indexers_ = 0;
  Trunk trunk_;
};

}  // namespace

Trunk load_trunk(const ModelConfig& config, Executor& executor, const ByteProgress& progress) {
  return TrunkLoader(config, executor).load(progress);
}

}  // namespace millrace

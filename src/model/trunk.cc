#include "model/trunk.h"

#include <cmath>
#include <cstring>

#include "base/bf16.h"

namespace millrace {
namespace {

WeightFormat format_of(MatrixForm form) {
  if (form == MatrixForm::kShipped) return WeightFormat::kBf16;
  return form == MatrixForm::kPacked ? WeightFormat::kPackedBf16 : WeightFormat::kInt8;
}

class TrunkLoader {
 public:
  TrunkLoader(const ModelConfig& config, const Catalogue& catalogue, RangeReader& reader, Backend& backend)
      : config_(config), catalogue_(catalogue), reader_(reader), backend_(backend) {}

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
    trunk_.head = matrix_named(std::string(kHeadTensor));
    read_matrices(progress);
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
    return {matrix(name + "gate_proj"), matrix(name + "up_proj"), matrix(name + "down_proj")};
  }

  MoeBranch moe() {
    const std::string name = "block_sparse_moe.";
    return {.router = matrix(name + "gate"),
            .routing = {floats(name + "gate.e_score_correction_bias"), config_.moe.experts_per_token,
                        config_.moe.scaling_factor},
            .latent_down = matrix(name + "routed_expert_down_proj"),
            .latent_norm = floats(name + "routed_expert_norm.weight"),
            .latent_up = matrix(name + "routed_expert_up_proj"),
            .shared = glu(name + "shared_experts.")};
  }

  KdaBranch kda() {
    const KdaConfig& sizes = config_.kda;
    // A_log is per head; the values after the last head are padding.
    std::vector<float> decay_rate = read_floats("A_log");
    decay_rate.resize(sizes.heads);
    for (float& rate : decay_rate) rate = std::exp(rate);
    return {.query = matrix("q_proj"),
            .key = matrix("k_proj"),
            .value = matrix("v_proj"),
            .decay_down = matrix("f_a_proj"),
            .decay_up = matrix("f_b_proj"),
            .update_rate = matrix("b_proj"),
            .recurrence = {sizes.heads, sizes.head_width, sizes.conv_taps, sizes.gate_lower_bound,
                           upload(conv_by_tap()), floats("dt_bias"), upload(decay_rate)},
            .head_norm = floats("o_norm.weight"),
            .output_gate = matrix("g_proj"),
            .output = matrix("o_proj")};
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
    return {.query_down = matrix("q_a_proj"),
            .query_norm = floats("q_a_layernorm.weight"),
            .query_up = matrix("q_b_proj"),
            .entry = matrix("kv_a_proj_with_mqa"),
            .latent_norm = floats("kv_a_layernorm.weight"),
            .attention = {sizes.heads, sizes.key_width, sizes.shared_key_width, sizes.value_width, matrix("kv_b_proj")},
            .output_gate = matrix("g_proj"),
            .output = matrix("o_proj")};
  }

  Matrix matrix(const std::string& name) { return matrix_named(prefix_ + name + ".weight"); }

  // Only sets memory aside: read_matrices() fills them all in one stream.
  Matrix matrix_named(const std::string& name) {
    const TrunkTensor& tensor = catalogue_.trunk.at(name);
    matrix_ranges_.push_back({tensor.range, name});
    matrix_addresses_.push_back(allocate(tensor.range.size_bytes));
    return Matrix::over(format_of(tensor.form), tensor.shape.at(0), tensor.shape.at(1), matrix_addresses_.back());
  }

  void read_matrices(const ByteProgress& progress) {
    uint64_t total_bytes = 0;
    uint64_t done_bytes = 0;
    for (const NamedRange& matrix : matrix_ranges_) total_bytes += matrix.range.size_bytes;
    reader_.read(matrix_ranges_, [&](size_t index, uint64_t offset, std::span<const std::byte> bytes) {
      backend_.upload(bytes, matrix_addresses_[index] + offset);
      done_bytes += bytes.size();
      if (progress) progress(done_bytes, total_bytes);
    });
  }

  std::vector<float> read_floats(const std::string& name) {
    const TrunkTensor& tensor = catalogue_.trunk.at(prefix_ + name);
    const NamedRange range{tensor.range, prefix_ + name};
    std::vector<std::byte> stored;
    reader_.read({&range, 1}, [&](size_t, uint64_t, std::span<const std::byte> bytes) {
      stored.insert(stored.end(), bytes.begin(), bytes.end());
    });
    const bool is_bf16 = tensor.type == TensorType::kBf16;
    std::vector<float> values(stored.size() / (is_bf16 ? 2 : 4));
    if (is_bf16) {
      widen_bf16(stored, values.data());
    } else {
      std::memcpy(values.data(), stored.data(), stored.size());
    }
    return values;
  }

  const float* floats(const std::string& name) { return upload(read_floats(name)); }

  const float* upload(const std::vector<float>& values) {
    std::byte* address = allocate(values.size() * sizeof(float));
    backend_.upload(std::as_bytes(std::span(values)), address);
    return reinterpret_cast<const float*>(address);
  }

  std::byte* allocate(size_t size_bytes) {
    return trunk_.buffers.emplace_back(backend_.allocate(size_bytes))->address();
  }

  const ModelConfig& config_;
  const Catalogue& catalogue_;
  RangeReader& reader_;
  Backend& backend_;

  std::string prefix_;  // Of the names being loaded.
  Trunk trunk_;
  std::vector<NamedRange> matrix_ranges_;
  std::vector<std::byte*> matrix_addresses_;
};

}  // namespace

uint64_t trunk_bytes(const Catalogue& catalogue) {
  uint64_t total = 0;
  for (const auto& [name, tensor] : catalogue.trunk) {
    if (name != kEmbeddingTensor) total += round_up(tensor.range.size_bytes, kPageBytes);
  }
  return total;
}

Trunk load_trunk(const ModelConfig& config, const Catalogue& catalogue, RangeReader& reader, Backend& backend,
                 const ByteProgress& progress) {
  return TrunkLoader(config, catalogue, reader, backend).load(progress);
}

}  // namespace millrace

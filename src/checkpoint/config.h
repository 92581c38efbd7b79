#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <vector>

#include "base/token.h"

namespace millrace {

enum class AttentionKind : uint8_t { kKda, kMla };

struct KdaConfig {
  size_t heads = 0;
  size_t head_width = 0;
  size_t conv_taps = 0;
  float gate_lower_bound = 0;

  size_t width() const { return heads * head_width; }
};

struct MlaConfig {
  size_t heads = 0;
  size_t query_rank = 0;
  size_t latent_width = 0;      // kv_lora_rank
  size_t key_width = 0;         // qk_nope_head_dim
  size_t shared_key_width = 0;  // qk_rope_head_dim; K3 rotates nothing
  size_t value_width = 0;
};

struct MoeConfig {
  size_t experts = 0;
  size_t experts_per_token = 0;
  size_t shared_experts = 0;
  size_t latent_width = 0;  // routed_expert_hidden_size
  size_t inner_width = 0;   // moe_intermediate_size
  float scaling_factor = 1;
};

// The sizes of a K3 checkpoint. Layers count from 0.
struct ModelConfig {
  size_t hidden_width = 0;
  size_t vocab_size = 0;
  size_t max_positions = 0;
  std::vector<AttentionKind> attention;  // One for each layer.
  size_t dense_layers = 0;               // The first layers, which have no experts. At most layers().
  size_t dense_inner_width = 0;
  size_t layers_per_block = 0;  // attn_res_block_size
  float norm_epsilon = 0;
  float gate_cap = 0;  // activation_situ_beta
  float up_cap = 0;    // activation_situ_linear_beta
  KdaConfig kda;
  MlaConfig mla;
  MoeConfig moe;
  std::vector<TokenId> stop_tokens;  // Every eos_token_id of config.json and generation_config.json.

  size_t layers() const { return attention.size(); }
};

// Reads config.json, and generation_config.json if it is there. Whatever Millrace cannot compute exactly is refused
// by the name of its key.
ModelConfig read_config(const std::filesystem::path& model_root);

// The released Kimi K3.
ModelConfig released_config();

}  // namespace millrace

#include "measure/synth/synth.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/base64.h"

namespace millrace {
namespace {

constexpr size_t kByteTokens = 256;
constexpr size_t kSpecialTokens = 256;
constexpr size_t kEndOfMessagePlace = 2;

struct NamedToken {
  size_t place;  // Among the special tokens, which end the vocabulary.
  const char* content;
  bool special = true;
};

constexpr std::array<NamedToken, 16> kNamedTokens = {{
    {0, "[BOS]"},
    {1, "[EOS]"},
    {kEndOfMessagePlace, "<|end_of_msg|>"},
    {3, "<|open|>", false},
    {4, "<|close|>", false},
    {5, "<|sep|>", false},
    {6, "[start_header_id]"},
    {7, "[end_header_id]"},
    {9, "[EOT]"},
    {18, "<|media_begin|>"},
    {19, "<|media_content|>"},
    {20, "<|media_end|>"},
    {21, "<|media_pad|>"},
    {65, "<osagent_mode>"},
    {254, "[UNK]"},
    {255, "[PAD]"},
}};

constexpr const char* kConfigFormat = R"({{
  "architectures": ["KimiK{version}ForConditionalGeneration"],
  "model_type": "kimi_k{version}",{vision}
  "eos_token_id": {stop_tokens},
  "text_config": {{
    "model_type": "kimi_linear",{indexer}
    "eos_token_id": {stop_tokens},
    "hidden_size": {hidden_width},
    "vocab_size": {vocab_size},
    "max_position_embeddings": {max_positions},
    "num_hidden_layers": {layers},
    "first_k_dense_replace": {dense_layers},
    "intermediate_size": {dense_inner_width},
    "attn_res_block_size": {layers_per_block},
    "rms_norm_eps": {norm_epsilon},
    "hidden_act": "situ",
    "activation_situ_beta": {gate_cap},
    "activation_situ_linear_beta": {up_cap},
    "tie_word_embeddings": false,
    "linear_attn_config": {{
      "kda_layers": [{kda_layers}],
      "full_attn_layers": [{mla_layers}],
      "num_heads": {kda_heads},
      "head_dim": {kda_head_width},
      "short_conv_kernel_size": {conv_taps},
      "gate_lower_bound": {gate_lower_bound},
      "use_full_rank_gate": true
    }},
    "num_attention_heads": {mla_heads},
    "num_key_value_heads": {mla_heads},
    "q_lora_rank": {query_rank},
    "kv_lora_rank": {mla_latent_width},
    "qk_nope_head_dim": {key_width},
    "qk_rope_head_dim": {shared_key_width},
    "v_head_dim": {value_width},
    "mla_use_nope": true,
    "mla_use_output_gate": true,
    "num_experts": {experts},
    "num_experts_per_token": {experts_per_token},
    "num_shared_experts": {shared_experts},
    "routed_expert_hidden_size": {moe_latent_width},
    "moe_intermediate_size": {moe_inner_width},
    "routed_scaling_factor": {scaling_factor},
    "latent_moe_use_norm": true,
    "moe_layer_freq": 1,
    "moe_renormalize": true,
    "moe_router_activation_func": "sigmoid",
    "num_expert_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "quantization_config": {{
      "quant_method": "compressed-tensors",
      "format": "mxfp4-pack-quantized",
      "config_groups": {{
        "group_0": {{
          "targets": ["Linear"],
          "weights": {{"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": true}}
        }}
      }}
    }}
  }}
}}
)";

// Counted from 1, as config.json does.
std::string layer_numbers(const ModelConfig& config, AttentionKind kind) {
  std::vector<size_t> numbers;
  for (size_t layer = 0; layer < config.layers(); ++layer) {
    if (config.attention[layer] == kind) numbers.push_back(layer + 1);
  }
  return fmt::format("{}", fmt::join(numbers, ", "));
}

std::string stop_tokens_json(const ModelConfig& config) {
  const std::string ids = fmt::format("{}", fmt::join(config.stop_tokens, ", "));
  return config.stop_tokens.size() == 1 ? ids : "[" + ids + "]";
}

std::string indexer_section(const ModelConfig& config) {
  if (!config.indexer) return "";
  return fmt::format(R"(
    "dsa_config": {{
      "dsa_layers": [{}],
      "index_num_heads": {},
      "index_head_dim": {},
      "index_topk": {},
      "index_k_norm_type": "layernorm",
      "index_rope_dim": 0,
      "index_topk_freq": 1,
      "index_skip_topk_offset": 1
    }},)",
                     layer_numbers(config, AttentionKind::kMla), config.indexer->heads, config.indexer->head_width,
                     config.indexer->chosen_positions);
}

std::string vision_section(const VisionConfig& vision) {
  const TowerConfig& tower = vision.tower;
  return fmt::format(R"(
  "media_placeholder_token_id": {},
  "vision_config": {{
    "patch_size": {},
    "vt_hidden_size": {},
    "vt_intermediate_size": {},
    "vt_num_hidden_layers": {},
    "vt_num_attention_heads": {},
    "qkv_hidden_size": {},
    "init_pos_emb_height": {},
    "init_pos_emb_width": {},
    "text_hidden_size": {},
    "projector_ln_eps": {},
    "pos_emb_interpolation_mode": "bilinear",
    "norm_type": "rmsnorm",
    "merge_type": "sd2_tpool",
    "merge_kernel_size": [2, 2],
    "mm_projector_type": "patchmergerv2",
    "attn_bias": false,
    "linear_bias": false,
    "patch_embed_proj_bias": false
  }},)",
                     vision.pad_token, tower.patch_pixels, tower.width, tower.inner_width, tower.blocks, tower.heads,
                     tower.attention_width, tower.table_rows, tower.table_columns, tower.output_width,
                     tower.projector_epsilon);
}

// " a", " b", ..., "zz", " aa", ...: a space or a letter, then letters. Each is an earlier token plus one letter, so
// merging reaches it.
std::string generated_word(size_t index) {
  constexpr std::string_view kStarts = " abcdefghijklmnopqrstuvwxyz";
  constexpr size_t kLetters = 26;
  const size_t stem = index / kLetters;
  return (stem < kStarts.size() ? std::string(1, kStarts[stem]) : generated_word(stem - kStarts.size())) +
         kStarts[1 + index % kLetters];
}

}  // namespace

std::string format_config(const ModelConfig& config, bool has_tower) {
  using fmt::arg;
  const auto& kda = config.kda;
  const auto& mla = config.mla;
  const auto& moe = config.moe;
  return fmt::format(
      fmt::runtime(kConfigFormat), arg("version", config.indexer ? 31 : 3), arg("indexer", indexer_section(config)),
      arg("vision", has_tower ? vision_section(released_vision_config(config)) : ""),
      arg("stop_tokens", stop_tokens_json(config)), arg("hidden_width", config.hidden_width),
      arg("vocab_size", config.vocab_size), arg("max_positions", config.max_positions), arg("layers", config.layers()),
      arg("dense_layers", config.dense_layers), arg("dense_inner_width", config.dense_inner_width),
      arg("layers_per_block", config.layers_per_block), arg("norm_epsilon", config.norm_epsilon),
      arg("gate_cap", config.gate_cap), arg("up_cap", config.up_cap),
      arg("kda_layers", layer_numbers(config, AttentionKind::kKda)),
      arg("mla_layers", layer_numbers(config, AttentionKind::kMla)), arg("kda_heads", kda.heads),
      arg("kda_head_width", kda.head_width), arg("conv_taps", kda.conv_taps),
      arg("gate_lower_bound", kda.gate_lower_bound), arg("mla_heads", mla.heads), arg("query_rank", mla.query_rank),
      arg("mla_latent_width", mla.latent_width), arg("key_width", mla.key_width),
      arg("shared_key_width", mla.shared_key_width), arg("value_width", mla.value_width), arg("experts", moe.experts),
      arg("experts_per_token", moe.experts_per_token), arg("shared_experts", moe.shared_experts),
      arg("moe_latent_width", moe.latent_width), arg("moe_inner_width", moe.inner_width),
      arg("scaling_factor", moe.scaling_factor));
}

std::string format_preprocessor_config(const ModelConfig& config) {
  const VisionConfig vision = released_vision_config(config);
  return fmt::format(R"({{
  "media_proc_cfg": {{
    "patch_size": {},
    "merge_kernel_size": 2,
    "in_patch_limit": {},
    "patch_limit_on_one_side": {},
    "image_mean": {},
    "image_std": {},
    "transparent_bg_fill_stage": "after_resize",
    "transparent_bg_config": {{
      "pattern": "chessboard",
      "chessboard_square_size": {},
      "chessboard_square_on_top_left": true,
      "chessboard_white_value": {},
      "chessboard_gray_value": {}
    }}
  }}
}}
)",
                     vision.tower.patch_pixels, vision.most_patches, vision.most_side_patches, vision.tower.means,
                     vision.tower.deviations, vision.chessboard.square_pixels, vision.chessboard.levels[0],
                     vision.chessboard.levels[1]);
}

std::string format_generation_config(const ModelConfig& config) {
  return fmt::format("{{\n  \"max_length\": {},\n  \"eos_token_id\": {}\n}}", config.max_positions,
                     stop_tokens_json(config));
}

std::string format_tiktoken_model(size_t vocab_size) {
  std::string text;
  for (size_t rank = 0; rank + kSpecialTokens < vocab_size; ++rank) {
    const std::string bytes =
        rank < kByteTokens ? std::string(1, static_cast<char>(rank)) : generated_word(rank - kByteTokens);
    text += fmt::format("{} {}\n", to_base64(bytes), rank);
  }
  return text;
}

std::string format_tokenizer_config(size_t vocab_size) {
  std::vector<std::string> entries;
  entries.reserve(kNamedTokens.size());
  for (const NamedToken& token : kNamedTokens) {
    entries.push_back(fmt::format(R"(    "{}": {{"content": "{}", "special": {}}})",
                                  vocab_size - kSpecialTokens + token.place, token.content, token.special));
  }
  return fmt::format(R"({{
  "bos_token": "[BOS]",
  "eos_token": "[EOS]",
  "pad_token": "[PAD]",
  "unk_token": "[UNK]",
  "added_tokens_decoder": {{
{}
  }}
}}
)",
                     fmt::join(entries, ",\n"));
}

TokenId end_of_message_token(size_t vocab_size) {
  return static_cast<TokenId>(vocab_size - kSpecialTokens + kEndOfMessagePlace);
}

}  // namespace millrace

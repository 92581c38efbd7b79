"""The sizes of the model and its drafter, under the released models' keys."""

from demo.chat import Json, Special
from demo.vocabulary import ORDINARY_TOKENS, SPECIAL_TOKENS, special_id

DRAFTER_FOLDER = "k3-draft-dspark"
DRAFT_ROWS = 7
KDA_TAPS = 4
# Decay within a chunk is at most exp(5 * 16), which float32 holds.
KDA_CHUNK = 16
MXFP4_GROUP = 32

TOKEN_IDS = {
    "bos_token_id": special_id(Special.BOS),
    "eos_token_id": special_id(Special.END_OF_MESSAGE),
    "pad_token_id": special_id(Special.PAD),
}
SHARED: Json = TOKEN_IDS | {
    "hidden_size": 192,
    "vocab_size": ORDINARY_TOKENS + SPECIAL_TOKENS,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 96,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "tie_word_embeddings": False,
}
MXFP4_WEIGHTS = {"group_size": MXFP4_GROUP, "num_bits": 4, "scale_dtype": "torch.uint8", "strategy": "group"}

TARGET: Json = SHARED | {
    "model_type": "kimi_linear",
    "num_hidden_layers": 5,
    "attn_res_block_size": 3,
    "linear_attn_config": {
        "kda_layers": [1, 2, 4],
        "full_attn_layers": [3, 5],
        "num_heads": 4,
        "head_dim": 32,
        "short_conv_kernel_size": KDA_TAPS,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "first_k_dense_replace": 1,
    "intermediate_size": 384,
    "num_experts": 256,
    "num_experts_per_token": 16,
    "num_shared_experts": 4,
    "routed_expert_hidden_size": 64,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.0,
    "latent_moe_use_norm": True,
    "moe_layer_freq": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "num_expert_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "use_grouped_topk": True,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {
                "format": "mxfp4-pack-quantized",
                "targets": ["Linear"],
                "weights": MXFP4_WEIGHTS | {"dynamic": False, "symmetric": True, "type": "float"},
            }
        },
        "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*", "re:.*lm_head.*"],
    },
}
MODEL: Json = TOKEN_IDS | {
    "architectures": ["KimiK3ForConditionalGeneration"],
    "model_type": "kimi_k3",
    "media_placeholder_token_id": special_id(Special.MEDIA_PAD),
    "text_config": TARGET,
}

DRAFTER: Json = SHARED | {
    "architectures": ["K3DSparkModel"],
    "model_type": "k3_dspark",
    "num_hidden_layers": 2,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "mla_use_nope": False,
    "mla_use_output_gate": False,
    "draft_vocab_size": SHARED["vocab_size"],
    "rope_theta": 10000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 1024,
        "rope_theta": 10000.0,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "target_layer_ids": [0, 2, 4],
    "num_target_layers": 3,
    "target_hidden_size": TARGET["hidden_size"],
    "target_num_hidden_layers": TARGET["num_hidden_layers"],
    "mask_token_id": special_id(Special.MASK),
    "markov_rank": 32,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
    "torch_dtype": "bfloat16",
    "_torchspec_version": "0.1.0",
}

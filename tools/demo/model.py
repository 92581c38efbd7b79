"""K3's architecture in PyTorch, for rows that hold several documents."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from demo import mxfp4
from demo.chat import Json
from demo.config import KDA_CHUNK
from demo.kda import Kda
from demo.layers import LatentAttention, Mlp, Norm, full_precision, linear

MLA_NORM_EPS = 1e-6


class Situ(nn.Module):
    def __init__(self, config: Json) -> None:
        super().__init__()
        self.gate_cap, self.up_cap = config["activation_situ_beta"], config["activation_situ_linear_beta"]

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return (
            (gate / self.gate_cap).tanh() * gate.sigmoid() * (up / self.up_cap).tanh() * (self.gate_cap * self.up_cap)
        )


class Mla(LatentAttention):
    def __init__(self, config: Json) -> None:
        super().__init__(config, MLA_NORM_EPS)
        self.g_proj = linear(config["hidden_size"], self.heads * self.value_width)

    def forward(self, x: Tensor, documents: Tensor) -> Tensor:
        visible = (documents[:, :, None] == documents[:, None]).tril()
        return self.o_proj(self.attend(self.queries(x), *self.entries(x), visible) * self.g_proj(x).sigmoid())


class Experts(nn.Module):
    """Multiplies by every expert and keeps the chosen ones' results. At this size that beats sorting the tokens."""

    def __init__(self, config: Json) -> None:
        super().__init__()
        count, latent, inner = (
            config[k] for k in ("num_experts", "routed_expert_hidden_size", "moe_intermediate_size")
        )
        self.w1, self.w3 = (nn.Parameter(torch.randn(count, inner, latent) / latent**0.5) for _ in range(2))
        self.w2 = nn.Parameter(torch.randn(count, latent, inner) / inner**0.5)
        self.activation = Situ(config)

    def forward(self, z: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        count, inner, _ = self.w1.shape
        both = z @ mxfp4.rounded(torch.cat([self.w1, self.w3], 1)).flatten(0, 1).T
        index = chosen[..., None].expand(-1, -1, -1, 2 * inner)
        gate, up = both.unflatten(-1, (count, -1)).gather(2, index).chunk(2, -1)
        active = self.activation(gate, up) * shares[..., None].to(gate.dtype)
        spread = active.new_zeros(*z.shape[:2], count, inner).scatter_(2, index[..., :inner], active)
        return spread.flatten(2) @ mxfp4.rounded(self.w2).mT.flatten(0, 1)


class Moe(nn.Module):
    def __init__(self, config: Json) -> None:
        super().__init__()
        width, latent = config["hidden_size"], config["routed_expert_hidden_size"]
        self.per_token, self.scaling = config["num_experts_per_token"], config["routed_scaling_factor"]
        self.gate = linear(width, config["num_experts"], 0.7)
        self.gate.register_buffer("e_score_correction_bias", torch.zeros(config["num_experts"]))
        self.routed_expert_down_proj, self.routed_expert_up_proj = linear(width, latent), linear(latent, width, 0.2)
        self.routed_expert_norm = Norm(latent, config["rms_norm_eps"])
        self.experts = Experts(config)
        self.shared_experts = Mlp(width, config["num_shared_experts"] * config["moe_intermediate_size"], Situ(config))

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x):
            scores = self.gate(x).sigmoid()
        self.chosen = (scores.detach() + self.gate.e_score_correction_bias).topk(self.per_token, sorted=False).indices
        picked = scores.gather(-1, self.chosen)
        shares = self.scaling * picked / (picked.sum(-1, keepdim=True) + 1e-20)
        y = self.experts(self.routed_expert_down_proj(x), self.chosen, shares)
        return self.routed_expert_up_proj(self.routed_expert_norm(y)) + self.shared_experts(x)

    def balance(self, token_weights: Tensor, rate: Tensor) -> Tensor:
        """Moves the bias toward an even load in the last pass. Returns the busiest expert's load over the mean."""
        bias = self.gate.e_score_correction_bias
        weights = token_weights[..., None].expand_as(self.chosen)
        load = (
            bias.new_zeros(len(weights), len(bias)).scatter_add_(1, self.chosen.flatten(1), weights.flatten(1)).sum(0)
        )
        relative = load / load.mean()
        bias += rate * (1 - relative).clamp(min=-1)
        bias -= bias.mean()
        return relative.max()


def mix(vectors: list[Tensor], norm: Norm, projection: nn.Linear) -> Tensor:
    if len(vectors) == 1:
        return vectors[0]
    direction = norm.weight * projection.weight[0]
    with full_precision(direction):
        lengths = torch.stack([torch.linalg.vector_norm(vector, dim=-1) for vector in vectors])
        scores = torch.stack([vector @ direction for vector in vectors])
        shares = (scores * (lengths.square() / len(direction) + norm.eps).rsqrt()).softmax(0)[..., None].unbind()
    mixed = shares[0] * vectors[0]
    for share, vector in zip(shares[1:], vectors[1:], strict=True):
        mixed = mixed.addcmul(share, vector)
    return mixed


class Layer(nn.Module):
    def __init__(self, config: Json, number: int) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        self.starts_block = number % config["attn_res_block_size"] == 0
        self.is_dense = number < config["first_k_dense_replace"]
        self.self_attention_res_norm, self.self_attention_res_proj = Norm(width, eps), linear(width, 1, 0)
        self.mlp_res_norm, self.mlp_res_proj = Norm(width, eps), linear(width, 1, 0)
        self.input_layernorm, self.post_attention_layernorm = Norm(width, eps), Norm(width, eps)
        self.self_attn = Kda(config) if number + 1 in config["linear_attn_config"]["kda_layers"] else Mla(config)
        if self.is_dense:
            self.mlp = Mlp(width, config["intermediate_size"], Situ(config))
        else:
            self.block_sparse_moe = Moe(config)

    def forward(self, blocks: list[Tensor], run: Tensor, documents: Tensor) -> Tensor:
        x = self.input_layernorm(mix([*blocks, run], self.self_attention_res_norm, self.self_attention_res_proj))
        attended = self.self_attn(x, documents)
        if self.starts_block:
            blocks.append(run)
        run = attended.to(run.dtype) if self.starts_block else run + attended
        x = self.post_attention_layernorm(mix([*blocks, run], self.mlp_res_norm, self.mlp_res_proj))
        return run + (self.mlp(x) if self.is_dense else self.block_sparse_moe(x))


class Model(nn.Module):
    def __init__(self, config: Json) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], width)
        self.layers = nn.ModuleList(Layer(config, number) for number in range(config["num_hidden_layers"]))
        self.output_attn_res_norm, self.output_attn_res_proj = Norm(width, eps), linear(width, 1, 0)
        self.norm = Norm(width, eps)
        self.lm_head = linear(width, config["vocab_size"], 0.3)

    def forward(self, ids: Tensor, documents: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and the running sum as each layer finishes. Rows are laid out as `batches` does it."""
        blocks: list[Tensor] = []
        runs = [self.embed_tokens(ids)]
        for layer in self.layers:
            runs.append(layer(blocks, runs[-1], documents))
        x = self.norm(mix([*blocks, runs[-1]], self.output_attn_res_norm, self.output_attn_res_proj))
        return self.lm_head(x), runs[1:]

    def evaluate(self, ids: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """The same for one sequence of any length, as a batch of one."""
        padded = torch.tensor([[*ids, *[0] * (-len(ids) % KDA_CHUNK)]])
        logits, runs = self(padded, torch.ones_like(padded))
        return logits[:, : len(ids)], [run[:, : len(ids)] for run in runs]

"""What the model and the drafter are both built from. Attributes are named as the checkpoints' tensors are."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from demo.chat import Json


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain / inputs**0.5)
    return layer


def full_precision(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int, activation: nn.Module) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(width, inner), linear(width, inner)
        self.down_proj = linear(inner, width, 0.5)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x), self.up_proj(x)))


class LatentAttention(nn.Module):
    """MLA without what the two models do differently: rotation and the output gate."""

    def __init__(self, config: Json, eps: float) -> None:
        super().__init__()
        width, q_rank, self.kv_rank = config["hidden_size"], config["q_lora_rank"], config["kv_lora_rank"]
        self.heads, self.value_width = config["num_attention_heads"], config["v_head_dim"]
        self.own_width, self.shared_width = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        self.q_a_proj, self.q_a_layernorm = linear(width, q_rank), Norm(q_rank, eps)
        self.q_b_proj = linear(q_rank, self.heads * (self.own_width + self.shared_width))
        self.kv_a_proj_with_mqa = linear(width, self.kv_rank + self.shared_width)
        self.kv_a_layernorm = Norm(self.kv_rank, eps)
        self.kv_b_proj = linear(self.kv_rank, self.heads * (self.own_width + self.value_width))
        self.o_proj = linear(self.heads * self.value_width, width, 0.5)
        self.scale = (self.own_width + self.shared_width) ** -0.5

    def queries(self, x: Tensor) -> Tensor:
        return self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))).unflatten(-1, (self.heads, -1))

    def entries(self, x: Tensor) -> tuple[Tensor, Tensor]:
        latent, shared = self.kv_a_proj_with_mqa(x).split([self.kv_rank, self.shared_width], -1)
        return self.kv_a_layernorm(latent), shared[:, :, None]

    def attend(self, queries: Tensor, latent: Tensor, shared: Tensor, visible: Tensor) -> Tensor:
        expanded = self.kv_b_proj(latent).unflatten(-1, (self.heads, -1))
        own, values = expanded.split([self.own_width, self.value_width], -1)
        keys = torch.cat([own, shared.expand(-1, -1, self.heads, -1)], -1)
        by_head = (part.transpose(1, 2) for part in (queries, keys, values))
        mixed = functional.scaled_dot_product_attention(*by_head, attn_mask=visible[:, None], scale=self.scale)
        return mixed.transpose(1, 2).flatten(2)

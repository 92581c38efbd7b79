"""Kimi Delta Attention, a chunk of positions at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from demo.chat import Json
from demo.config import KDA_CHUNK, KDA_TAPS
from demo.layers import Norm, full_precision, linear


class UnitLowerInverse(torch.autograd.Function):
    """The inverse of I + A, of which only A's part below the diagonal is read."""

    @staticmethod
    def forward(context: Any, a: Tensor) -> Tensor:
        # Joins inverted blocks in pairs. The shorter power series cancels badly when keys repeat.
        index = torch.arange(KDA_CHUNK, device=a.device)
        inverse = torch.eye(KDA_CHUNK, dtype=a.dtype, device=a.device)
        for level in range(KDA_CHUNK.bit_length() - 1):
            block = index >> level
            corner = a * ((block[:, None] == block + 1) & (block % 2 == 0))
            inverse = inverse - (inverse @ corner @ inverse if level else corner)
        context.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        [inverse] = context.saved_tensors
        return -(inverse.mT @ gradient @ inverse.mT).tril(-1)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, continues: Tensor) -> Tensor:
    """Takes [chunks, sequences, KDA_CHUNK, width]. `continues` is 0 for a chunk that hands no state to the next."""
    total = log_decay.cumsum(-2)
    # Measured from the chunk's middle, neither factor of a decay between two positions overflows.
    centred = total - total[..., KDA_CHUNK // 2, None, :].detach()
    rising, from_start = centred.exp(), total.exp()
    earlier_keys = (k * (-centred).exp()).mT
    weighted_keys = k * beta
    solve = UnitLowerInverse.apply((weighted_keys * rising) @ earlier_keys)
    # With the state S at the chunk's start, its positions write `fresh - recalled @ S`.
    fresh, recalled = solve @ (v * beta), solve @ (weighted_keys * from_start)

    keys_at_end = (k * (total[..., -1:, :] - total).exp() * continues).mT
    carried = torch.diag_embed(from_start[..., -1, :]) * continues - keys_at_end @ recalled
    added = keys_at_end @ fresh
    states = [torch.zeros_like(added[0])]
    for carry, addition in zip(carried.unbind()[:-1], added.unbind()[:-1], strict=True):
        states.append(torch.baddbmm(addition, carry, states[-1]))
    state = torch.stack(states)
    return (q * from_start) @ state + ((q * rising) @ earlier_keys).tril() @ (fresh - recalled @ state)


class Convolution(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, 1, KDA_TAPS) / KDA_TAPS**0.5)

    def forward(self, x: Tensor) -> Tensor:
        padded = functional.pad(x.mT, (KDA_TAPS - 1, 0))
        return functional.silu(functional.conv1d(padded, self.weight, groups=len(self.weight))).mT


class Kda(nn.Module):
    def __init__(self, config: Json) -> None:
        super().__init__()
        own, width = config["linear_attn_config"], config["hidden_size"]
        self.heads, self.head_width, self.lower_bound = own["num_heads"], own["head_dim"], own["gate_lower_bound"]
        inner = self.heads * self.head_width
        self.q_proj, self.k_proj, self.v_proj, self.g_proj = (linear(width, inner) for _ in range(4))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (Convolution(inner) for _ in range(3))
        self.f_a_proj, self.f_b_proj = linear(width, self.head_width), linear(self.head_width, inner, 0.3)
        self.b_proj = linear(width, self.heads)
        # Padded with zeros, as in the release.
        self.A_log = nn.Parameter(torch.zeros(self.head_width))
        # Memories from one token to several hundred.
        self.dt_bias = nn.Parameter(torch.linspace(-8, -1.5, inner))
        self.o_norm = Norm(self.head_width, config["rms_norm_eps"])
        self.o_proj = linear(inner, width, 0.5)

    def forward(self, x: Tensor, documents: Tensor) -> Tensor:
        rows = len(x)
        x = x * (documents > 0)[..., None]

        def chunked(values: Tensor) -> Tensor:
            split = values.unflatten(-1, (self.heads, -1)).unflatten(1, (-1, KDA_CHUNK)).permute(1, 0, 3, 2, 4)
            return split.to(self.A_log.dtype, memory_format=torch.contiguous_format).flatten(1, 2)

        def unit(values: Tensor) -> Tensor:
            return values * (values.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

        q, k, v = self.q_conv1d(self.q_proj(x)), self.k_conv1d(self.k_proj(x)), self.v_conv1d(self.v_proj(x))
        rate = self.A_log[: self.heads, None].exp().expand(-1, self.head_width).flatten()
        log_decay = self.lower_bound * (rate * (self.f_b_proj(self.f_a_proj(x)) + self.dt_bias)).sigmoid()
        beta = chunked(self.b_proj(x)).sigmoid()
        # A document ends in padding, so a chunk whose last token is padding ends one.
        continues = chunked((documents > 0)[..., None].expand(-1, -1, self.heads))[..., -1:, :]
        with full_precision(x):
            q = unit(chunked(q)) * self.head_width**-0.5
            o = delta_rule(q, unit(chunked(k)), chunked(v), chunked(log_decay), beta, continues)
        o = self.o_norm(o).unflatten(1, (rows, self.heads)).permute(1, 0, 3, 2, 4).flatten(3).flatten(1, 2)
        return self.o_proj(o * self.g_proj(x).sigmoid())

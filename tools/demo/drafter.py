"""DSpark's architecture in PyTorch, for many blocks at once."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from demo.chat import Json
from demo.config import DRAFT_ROWS
from demo.layers import LatentAttention, Mlp, Norm, linear
from demo.model import Model


def yarn_frequencies(rope: Json, width: int) -> list[float]:
    def pair_that_turns(turns: float) -> float:
        span = rope["original_max_position_embeddings"] / (2 * math.pi * turns)
        return width * math.log(span) / (2 * math.log(rope["rope_theta"]))

    low, high = math.floor(pair_that_turns(rope["beta_fast"])), math.ceil(pair_that_turns(rope["beta_slow"]))
    ramps = [min(max((pair - low) / (high - low), 0), 1) for pair in range(width // 2)]
    return [rope["rope_theta"] ** (-2 * i / width) * (1 - ramp + ramp / rope["factor"]) for i, ramp in enumerate(ramps)]


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Adjacent pairs are complex numbers, and `turns` holds one of length 1 for each."""
    pairs = torch.view_as_complex(x.to(turns.real.dtype).unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


class Swish(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up


class Attention(LatentAttention):
    def __init__(self, config: Json) -> None:
        super().__init__(config, config["rms_norm_eps"])
        rope = config["rope_parameters"]
        self.scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2

    def forward(self, x: Tensor, context: Tensor, turns: Tensor, visible: Tensor) -> Tensor:
        own, shared = self.queries(x).split([self.own_width, self.shared_width], -1)
        queries = torch.cat([own, rotate(shared, turns[:, context.shape[1] :])], -1)
        latent, shared = self.entries(torch.cat([context, x], 1))
        return self.o_proj(self.attend(queries, latent, rotate(shared, turns), visible))


class Layer(nn.Module):
    def __init__(self, config: Json) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        self.input_layernorm, self.post_attention_layernorm = Norm(width, eps), Norm(width, eps)
        self.self_attn = Attention(config)
        self.mlp = Mlp(width, config["intermediate_size"], Swish())

    def forward(self, x: Tensor, context: Tensor, turns: Tensor, visible: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, turns, visible)
        return x + self.mlp(self.post_attention_layernorm(x))


class Drafter(nn.Module):
    """It borrows the model's embedding and head, and sends no gradient into the model."""

    def __init__(self, config: Json) -> None:
        super().__init__()
        width, eps, rank = config["hidden_size"], config["rms_norm_eps"], config["markov_rank"]
        self.taps, self.mask_token = config["target_layer_ids"], config["mask_token_id"]
        self.context_proj = linear(len(self.taps) * config["target_hidden_size"], width)
        self.context_norm, self.final_norm = Norm(width, eps), Norm(width, eps)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        self.markov_head = nn.ModuleDict(
            {
                "markov_w1": nn.Embedding(config["vocab_size"], rank),
                "markov_w2": linear(rank, config["vocab_size"], 0.1),
            }
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(width + rank, 1)})
        frequencies = yarn_frequencies(config["rope_parameters"], config["qk_rope_head_dim"])
        self.register_buffer("frequencies", torch.tensor(frequencies), persistent=False)

    def forward(self, model: Model, runs: list[Tensor], ids: Tensor, documents: Tensor, anchors: Tensor) -> Tensor:
        """The normalized rows, [sequences, blocks, DRAFT_ROWS, width], of blocks that start at the given positions."""
        context = self.context_norm(self.context_proj(torch.cat([runs[tap].detach() for tap in self.taps], -1)))
        tokens = functional.pad(ids.gather(1, anchors)[..., None], (0, DRAFT_ROWS - 1), value=self.mask_token)
        x = functional.embedding(tokens.flatten(1), model.embed_tokens.weight.detach())

        rows, past = torch.arange(x.shape[1], device=x.device), torch.arange(ids.shape[1], device=x.device)
        block = rows // DRAFT_ROWS
        starts = anchors[:, block]
        angles = torch.cat([past.expand_as(ids), starts + rows % DRAFT_ROWS], 1)[..., None, None] * self.frequencies
        turns = torch.complex(angles.cos(), angles.sin())
        sees_past = (past < starts[..., None]) & (documents[:, None] == documents.gather(1, starts)[..., None])
        visible = torch.cat([sees_past, (block[:, None] == block).expand(len(x), -1, -1)], -1)
        for layer in self.layers:
            x = layer(x, context, turns, visible)
        return self.final_norm(x).unflatten(1, (-1, DRAFT_ROWS))

    def heads(self, model: Model, rows: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's logits and the logit of its confidence, given the token before the one that it predicts."""
        markov = self.markov_head["markov_w1"](previous)
        logits = functional.linear(rows, model.lm_head.weight.detach()) + self.markov_head["markov_w2"](markov)
        return logits, self.confidence_head["proj"](torch.cat([rows, markov], -1))[..., 0]

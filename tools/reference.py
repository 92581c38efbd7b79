"""Kimi K3's forward pass in float64 and in its plainest form, as a yardstick for the engine.

It shares no code with the engine and takes none of its shortcuts: there is no cache, and MLA builds explicit keys and
values. Arrays have one row for each position. The config is trusted to describe K3.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shards import CheckpointError, Floats, Shards

# The chosen experts, ascending, by (position, layer).
Routes = dict[tuple[int, int], list[int]]
# Takes the position, the layer, the biased scores and the experts that they select; returns the experts to use.
Reroute = Callable[[int, int, Floats, list[int]], list[int]]

MODEL = "language_model.model"
MLA_NORM_EPS = 1e-6
KDA_NORM_EPS = 1e-6


@dataclass(frozen=True)
class Evaluation:
    logits: Floats
    routes: Routes


def sigmoid(x: Floats) -> Floats:
    result: Floats = np.exp(-np.logaddexp(0.0, -x))
    return result


def softmax(x: Floats, axis: int) -> Floats:
    powers = np.exp(x - x.max(axis, keepdims=True))
    result: Floats = powers / powers.sum(axis, keepdims=True)
    return result


def largest(scores: Floats, count: int) -> list[int]:
    """The indices of the largest scores, ascending. A tie goes to the lower index."""
    return sorted(int(index) for index in np.argsort(-scores, kind="stable")[:count])


def read_config(model_root: Path) -> dict[str, Any]:
    path = model_root / "config.json"
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig"))["text_config"])
    except (OSError, ValueError, KeyError) as error:
        raise CheckpointError(f"cannot read {str(path)!r} ({error}); name the folder of a K3 checkpoint") from error


class Reference:
    def __init__(self, model_root: Path) -> None:
        self.config = read_config(model_root)
        self.shards = Shards(sorted(model_root.glob("model*.safetensors")))

    def evaluate(
        self, ids: Sequence[int], reroute: Reroute | None = None, on_layer: Callable[[int], None] | None = None
    ) -> Evaluation:
        """The logits and routes of every position. `on_layer` is told the number of each layer as it starts."""
        routes: Routes = {}
        blocks: list[Floats] = []
        run = self.shards.floats(f"{MODEL}.embed_tokens.weight", list(ids))
        for layer in range(self.config["num_hidden_layers"]):
            if on_layer:
                on_layer(layer)
            name = f"{MODEL}.layers.{layer}"

            x = self.rms(f"{name}.input_layernorm", self.mix(f"{name}.self_attention_res", [*blocks, run]))
            if layer % self.config["attn_res_block_size"] == 0:
                blocks.append(run)
                run = np.zeros_like(run)
            # The config numbers layers from 1.
            attend = self.kda if layer + 1 in self.config["linear_attn_config"]["kda_layers"] else self.mla
            run = run + attend(f"{name}.self_attn", x)

            x = self.rms(f"{name}.post_attention_layernorm", self.mix(f"{name}.mlp_res", [*blocks, run]))
            if layer < self.config["first_k_dense_replace"]:
                run = run + self.mlp(f"{name}.mlp", x)
            else:
                chosen, shares = self.route(f"{name}.block_sparse_moe", x, layer, reroute)
                routes.update({(position, layer): experts for position, experts in enumerate(chosen)})
                run = run + self.moe(f"{name}.block_sparse_moe", x, shares)

        x = self.rms(f"{MODEL}.norm", self.mix(f"{MODEL}.output_attn_res", [*blocks, run]))
        return Evaluation(self.shards.multiply("language_model.lm_head", x), routes)

    def rms(self, name: str, x: Floats, eps: float | None = None) -> Floats:
        mean_square = np.mean(x * x, axis=-1, keepdims=True)
        root: Floats = np.sqrt(mean_square + (self.config["rms_norm_eps"] if eps is None else eps))
        return self.shards.floats(f"{name}.weight") * x / root

    def mix(self, name: str, vectors: list[Floats]) -> Floats:
        stack = np.stack(vectors)
        scores = self.shards.multiply(f"{name}_proj", self.rms(f"{name}_norm", stack))
        result: Floats = np.sum(softmax(scores, axis=0) * stack, axis=0)
        return result

    def glu(self, gate: str, up: str, down: str, x: Floats) -> Floats:
        gate_cap, up_cap = self.config["activation_situ_beta"], self.config["activation_situ_linear_beta"]
        g, u = self.shards.multiply(gate, x), self.shards.multiply(up, x)
        return self.shards.multiply(down, gate_cap * np.tanh(g / gate_cap) * sigmoid(g) * up_cap * np.tanh(u / up_cap))

    def mlp(self, name: str, x: Floats) -> Floats:
        return self.glu(f"{name}.gate_proj", f"{name}.up_proj", f"{name}.down_proj", x)

    def convolved(self, name: str, x: Floats) -> Floats:
        """The projection `name`_proj, through its causal convolution and SiLU."""
        taps = self.shards.floats(f"{name}_conv1d.weight")[:, 0, :].T
        padded = np.pad(self.shards.multiply(f"{name}_proj", x), ((len(taps) - 1, 0), (0, 0)))
        total: Floats = np.sum([tap * padded[j : j + len(x)] for j, tap in enumerate(taps)], axis=0)
        return total * sigmoid(total)

    def kda(self, name: str, x: Floats) -> Floats:
        config, multiply = self.config["linear_attn_config"], self.shards.multiply
        heads, width = config["num_heads"], config["head_dim"]
        by_head = (len(x), heads, width)

        q, k, v = (self.convolved(f"{name}.{part}", x).reshape(by_head) for part in "qkv")
        q = q / np.sqrt(np.sum(q * q, axis=-1, keepdims=True) + KDA_NORM_EPS) / np.sqrt(width)
        k = k / np.sqrt(np.sum(k * k, axis=-1, keepdims=True) + KDA_NORM_EPS)
        f = multiply(f"{name}.f_b_proj", multiply(f"{name}.f_a_proj", x)) + self.shards.floats(f"{name}.dt_bias")
        # A_log has one value for each head, then padding.
        rate = np.exp(self.shards.floats(f"{name}.A_log")[:heads, None])
        decay = np.exp(config["gate_lower_bound"] * sigmoid(rate * f.reshape(by_head)))
        beta = sigmoid(multiply(f"{name}.b_proj", x))

        state = np.zeros((heads, width, width))
        o = np.empty(by_head)
        for t in range(len(x)):
            state *= decay[t, :, :, None]
            correction = beta[t, :, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
            state += k[t, :, :, None] * correction[:, None, :]
            o[t] = np.einsum("hkv,hk->hv", state, q[t])
        return self.gated_output(name, self.rms(f"{name}.o_norm", o), x)

    def mla(self, name: str, x: Floats) -> Floats:
        multiply = self.shards.multiply
        by_head = (len(x), self.config["num_attention_heads"], -1)
        own_width, shared_width = self.config["qk_nope_head_dim"], self.config["qk_rope_head_dim"]

        q_latent = self.rms(f"{name}.q_a_layernorm", multiply(f"{name}.q_a_proj", x), MLA_NORM_EPS)
        q_own, q_shared = np.split(multiply(f"{name}.q_b_proj", q_latent).reshape(by_head), [own_width], axis=-1)
        c, r = np.split(multiply(f"{name}.kv_a_proj_with_mqa", x), [self.config["kv_lora_rank"]], axis=-1)
        c = self.rms(f"{name}.kv_a_layernorm", c, MLA_NORM_EPS)
        k, v = np.split(multiply(f"{name}.kv_b_proj", c).reshape(by_head), [own_width], axis=-1)

        o = np.empty_like(v)
        for t in range(len(x)):
            seen = slice(t + 1)
            scores = np.einsum("hd,jhd->hj", q_own[t], k[seen]) + q_shared[t] @ r[seen].T
            o[t] = np.einsum("hj,jhd->hd", softmax(scores / np.sqrt(own_width + shared_width), axis=1), v[seen])
        return self.gated_output(name, o, x)

    def gated_output(self, name: str, o: Floats, x: Floats) -> Floats:
        gate = sigmoid(self.shards.multiply(f"{name}.g_proj", x))
        return self.shards.multiply(f"{name}.o_proj", o.reshape(len(x), -1) * gate)

    def route(self, name: str, x: Floats, layer: int, reroute: Reroute | None) -> tuple[list[list[int]], Floats]:
        """Each position's experts, and the share of every expert in it: zero unless chosen."""
        scores = sigmoid(self.shards.multiply(f"{name}.gate", x))
        biased = scores + self.shards.floats(f"{name}.gate.e_score_correction_bias")
        chosen = []
        shares = np.zeros_like(scores)
        for t in range(len(x)):
            experts = largest(biased[t], self.config["num_experts_per_token"])
            if reroute:
                experts = reroute(t, layer, biased[t], experts)
            chosen.append(experts)
            shares[t, experts] = scores[t, experts] / (scores[t, experts].sum() + 1e-20)
        return chosen, self.config["routed_scaling_factor"] * shares

    def moe(self, name: str, x: Floats, shares: Floats) -> Floats:
        z = self.shards.multiply(f"{name}.routed_expert_down_proj", x)
        y = np.zeros_like(z)
        for number in np.flatnonzero(shares.any(axis=0)):
            rows, expert = np.flatnonzero(shares[:, number]), f"{name}.experts.{number}"
            y[rows] += shares[rows, number, None] * self.glu(f"{expert}.w1", f"{expert}.w3", f"{expert}.w2", z[rows])
        routed = self.shards.multiply(f"{name}.routed_expert_up_proj", self.rms(f"{name}.routed_expert_norm", y))
        return routed + self.mlp(f"{name}.shared_experts", x)

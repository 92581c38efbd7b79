"""Muon for the matrices and AdamW for the rest, in a form that a CUDA graph can replay."""

from collections import defaultdict

import torch
from torch import Tensor, nn

MUON_RATE = 4e-3
MUON_MOMENTUM = 0.93
MUON_WEIGHT_DECAY = 0.08
# By a part of the name. The first that matches counts.
ADAM_RATES = {"embed_tokens": 3e-2, "markov_w1": 3e-2, "_res_proj": 1e-3, "moe.gate.": 1e-3, "": 4e-3}
ADAM_MATRICES = ("embed_tokens", "lm_head", "_head.", "_res_proj", "moe.gate.", "conv1d", ".b_proj")


def orthogonalized(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(torch.bfloat16 if x.is_cuda else x.dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Optimizer:
    def __init__(self, networks: nn.Module, pace: Tensor) -> None:
        """`pace` scales every learning rate, and may change between steps."""
        self.pace = pace
        self.by_shape: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        by_rate = defaultdict(list)
        for name, parameter in networks.named_parameters():
            if parameter.ndim > 1 and not any(part in name for part in ADAM_MATRICES):
                self.by_shape[tuple(parameter.shape)].append(parameter)
            else:
                by_rate[next(rate for part, rate in ADAM_RATES.items() if part in name)].append(parameter)
        self.momenta = {shape: pace.new_zeros(len(group), *shape) for shape, group in self.by_shape.items()}
        groups = [{"params": group, "lr": pace * rate, "peak": rate} for rate, group in by_rate.items()]
        self.adam = torch.optim.AdamW(
            groups, betas=(0.9, 0.98), weight_decay=0.005, fused=True, capturable=pace.is_cuda
        )

    def step(self) -> None:
        for group in self.adam.param_groups:
            group["lr"].copy_(self.pace * group["peak"])
        self.adam.step()
        rate = self.pace * MUON_RATE
        with torch.no_grad():
            for shape, parameters in self.by_shape.items():
                gradients = torch.stack([parameter.grad for parameter in parameters])
                momentum = self.momenta[shape].lerp_(gradients, 1 - MUON_MOMENTUM)
                direction = orthogonalized(gradients.lerp_(momentum, MUON_MOMENTUM).flatten(0, -3)).float()
                # Scaled to the size of an AdamW update.
                updates = direction.contiguous().view_as(momentum) * (rate * 0.2 * max(shape[-2:]) ** 0.5)
                torch._foreach_mul_(parameters, 1 - rate * MUON_WEIGHT_DECAY)
                torch._foreach_sub_(parameters, updates.unbind())

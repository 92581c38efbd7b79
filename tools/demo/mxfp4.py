"""Rounds weights to MXFP4, and packs and unpacks them."""

import torch
from torch import Tensor

from demo.config import MXFP4_GROUP

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
SCALE_BIAS = 127


def split(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's rounded values, and the exponent of its scale."""
    groups = weights.float().unflatten(-1, (-1, MXFP4_GROUP))
    # The largest magnitude lands between 3.5 and 7, and so loses at most a seventh by clipping.
    exponents = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 7).log2().ceil()
    scaled = (groups / exponents.exp2()).clamp(-6, 6)
    magnitudes = scaled.abs()
    spacing = torch.where(magnitudes < 2, 0.5, torch.where(magnitudes < 4, 1.0, 2.0))
    return (scaled / spacing).round() * spacing, exponents


def rounded(weights: Tensor) -> Tensor:
    """The weights as they will be stored. Gradients pass straight through."""
    values, exponents = split(weights.detach())
    return (values * exponents.exp2()).flatten(-2).to(weights.dtype) + (weights - weights.detach())


def pack(weights: Tensor) -> tuple[Tensor, Tensor]:
    values, exponents = split(weights)
    codes = (torch.bucketize(values.abs(), torch.tensor(MAGNITUDES)) + 8 * (values < 0)).flatten(-2)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (exponents[..., 0] + SCALE_BIAS).byte()


def unpack(packed: Tensor, scales: Tensor) -> Tensor:
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(-2).long()
    values = torch.tensor(MAGNITUDES)[codes % 8] * (1 - 2 * (codes // 8))
    return values * (scales.float() - SCALE_BIAS).exp2().repeat_interleave(MXFP4_GROUP, -1)

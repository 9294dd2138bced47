"""From the sums of an update to what its gradients are divided by, without reading a value on the host."""

from typing import NamedTuple

import torch
from torch import Tensor


class Verdict(NamedTuple):
    norm: Tensor  # of the mean gradient, before clipping
    divisor: Tensor  # turns the gradients into that mean, clipped
    halted: Tensor  # 1 if this update or an earlier one that the host has not read was not finite


def judge(squared_norm: Tensor, loss: Tensor, scale: Tensor, halted: Tensor, clip_norm: float) -> Verdict:
    """The gradients are `scale` times their mean."""
    norm = squared_norm.sqrt() / scale
    clipping = ((norm + 1e-6) / clip_norm).clamp(min=1) if clip_norm > 0 else 1.0
    return Verdict(norm, (scale * clipping).float(), torch.where((loss + norm).isfinite(), halted, 1.0))

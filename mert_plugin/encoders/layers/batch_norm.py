"""Batch normalisation whose statistics leave out padding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.encoders.layers.precision import at_least_single


class BatchNorm(nn.BatchNorm2d):
    """For [batch, channels, bins, frames]. Once frozen, it keeps its statistics too."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        """`present` [batch, frames] marks the frames that are no padding."""
        stored = self.running_mean, self.running_var
        if not (self.training and self.weight.requires_grad):
            return F.batch_norm(x, *stored, self.weight, self.bias, False, 0.0, self.eps)
        if torch._C._current_graph_task_id() < 0:
            self.num_batches_tracked += 1
        else:  # the backward pass is computing the activations again
            stored = self.running_mean.clone(), self.running_var.clone()
        if present is None:
            return F.batch_norm(x, *stored, self.weight, self.bias, True, self.momentum, self.eps)
        is_own, count = present[:, None, None], present.sum() * x.shape[2]
        mean = (at_least_single(x) * is_own).sum(dim=(0, 2, 3), keepdim=True) / count
        centred = (x - mean) * is_own
        variance = centred.square().sum(dim=(0, 2, 3), keepdim=True) / count
        for running, new in zip(stored, (mean, variance * count / (count - 1).clamp(min=1))):
            running.lerp_(new.detach().flatten(), self.momentum)
        scale = self.weight[:, None, None] * torch.rsqrt(variance + self.eps)
        return (centred * scale + self.bias[:, None, None]).to(x.dtype)

"""A strided convolution over [batch, time, channels], without a transpose on either device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mert_plugin.encoders.layers.precision import autocast_dtype


def strided_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Convolve `x` [batch, time, inputs] with a `Conv1d` weight [outputs, inputs, kernel]."""
    if torch.compiler.is_exporting():
        return F.conv1d(x.mT, weight, bias, stride).mT.contiguous()
    # The matmuls gain only in the backward pass. They run clip by clip, which is slow for many narrow clips.
    if x.is_cpu and torch.is_grad_enabled() and weight.requires_grad and (len(x) <= 8 or x.shape[2] > 32):
        dtype = autocast_dtype(x)
        y = _Products.apply(x.to(dtype), weight.to(dtype).permute(2, 1, 0).contiguous(), stride)
        return y if bias is None else y + bias.to(dtype)
    # As a channels-last image, which is the layout that cuDNN computes in.
    weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    return F.conv2d(x[:, None].permute(0, 3, 1, 2), weight, bias, (1, stride)).permute(0, 2, 3, 1).squeeze(1)


def _seen_by_taps(x: Tensor, kernel: int, stride: int) -> list[Tensor]:
    """Return, for each kernel tap, a view of the frames that it multiplies."""
    reach = (x.shape[1] - kernel) // stride * stride + 1
    return [x[:, tap : tap + reach : stride] for tap in range(kernel)]


class _Products(torch.autograd.Function):
    """A convolution as one matrix product for each tap. oneDNN's backward pass is five times slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, taps)
        ctx.stride = stride
        views = _seen_by_taps(x, len(taps), stride)
        y = torch.bmm(views[0], taps[0].expand(x.shape[0], -1, -1))
        for view, tap in zip(views[1:], taps[1:]):
            y.baddbmm_(view, tap.expand(x.shape[0], -1, -1))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, taps = ctx.saved_tensors
        grad, grad_x = grad.contiguous(), torch.zeros_like(x)
        for view, tap in zip(_seen_by_taps(grad_x, len(taps), ctx.stride), taps):
            view.baddbmm_(grad, tap.T.expand(x.shape[0], -1, -1))
        grad_taps = [torch.bmm(view.mT, grad).sum(dim=0) for view in _seen_by_taps(x, len(taps), ctx.stride)]
        return grad_x, torch.stack(grad_taps), None

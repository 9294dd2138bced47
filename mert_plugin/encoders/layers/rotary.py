"""Rotary position embeddings. Value i of a head is rotated together with value i + half the head's width."""

from typing import Any

import torch
from torch import Tensor

ROTARY_BASE = 10_000.0


def rotation_tables(frames: int, pairs: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and signed sines for each value of a head, both [frames, 1, 2 × pairs]."""
    speeds = ROTARY_BASE ** (-torch.arange(pairs, device=like.device) / pairs)
    angles = torch.arange(frames, device=like.device)[:, None, None] * speeds
    cos, sin = angles.cos().to(like.dtype), angles.sin().to(like.dtype)
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate [batch, frames, heads, head width]."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int, out: Tensor) -> Tensor:
    halves = torch.mul(x, cos, out=out).chunk(2, -1)
    for half, partner, own_sin in zip(halves, reversed(x.chunk(2, -1)), sin.chunk(2, -1)):
        half.addcmul_(partner, own_sin, value=direction)
    return out


class _Rotation(torch.autograd.Function):
    """The rotation on a GPU, whose kernels cast as they read and write. It has a third of autograd's memory traffic."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        q, k, v = qkv.unbind(2)
        return _rotate(q, cos, sin, 1, q.new_empty(q.shape)), _rotate(k, cos, sin, 1, k.new_empty(k.shape)), v

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, None, None]:
        (cos, sin), grad = ctx.saved_tensors, grad_v.new_empty(*grad_v.shape[:2], 3, *grad_v.shape[2:])
        _rotate(grad_q, cos, sin, -1, grad[:, :, 0])
        _rotate(grad_k, cos, sin, -1, grad[:, :, 1])
        grad[:, :, 2] = grad_v
        return grad, None, None


def rotated(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Split [batch, frames, 3, heads, head width] into rotated queries, rotated keys and values."""
    if qkv.is_cpu:  # whose kernels are slow on mixed types
        cos, sin = cos.to(qkv.dtype), sin.to(qkv.dtype)
    if qkv.is_cuda and not torch.compiler.is_compiling():
        return tuple(_Rotation.apply(qkv, cos, sin))
    q, k, v = qkv.unbind(2)
    return turned(q, cos, sin).to(v.dtype), turned(k, cos, sin).to(v.dtype), v

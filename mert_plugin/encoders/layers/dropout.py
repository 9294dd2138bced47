"""Dropout, and attention with dropout. On a GPU they use torch's fused kernels.

On a CPU, torch draws one random number for each element, on one thread; here one draw serves four elements.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mert_plugin.encoders.layers.recompute import recomputed

_LEVELS = 2**16
_MOST_UNFUSED_FRAMES = 1024  # the scores take memory in proportion to the square


def _draws_its_own(x: Tensor, p: float) -> bool:
    return p > 0 and x.is_cpu and not torch.compiler.is_compiling()


def _multiplies_itself(q: Tensor, dropout: float) -> bool:
    is_mixed = q.is_cpu and q.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")
    return is_mixed and not dropout and q.shape[2] <= _MOST_UNFUSED_FRAMES


def _kept(x: Tensor, p: float) -> Tensor:
    """Draw a keep mask shaped like `x`, whose zeros have a probability within 2⁻¹⁷ of `p`."""
    words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    return (words.view(torch.int16)[: x.numel()].view(x.shape) >= round(p * _LEVELS) - _LEVELS // 2).view(torch.uint8)


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if self.training and _draws_its_own(x, self.p):
            return x * _kept(x, self.p) / (1 - self.p)
        return super().forward(x)


def attention_kernels() -> AbstractContextManager[Any]:
    """Allow every attention kernel of torch except cuDNN's, which torch 2.11 and later prefer on an H100.

    cuDNN takes about a second to plan each new shape, and has given NaN gradients under a mask (pytorch issue 196678).
    """
    if torch.compiler.is_exporting():  # whoever runs the exported graph chooses its kernels
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, present: Tensor | None = None) -> Tensor:
    """Attend over the frames marked in `present` [batch, frames]; q, k and v are [batch, heads, frames, head width].

    torch's fused CPU attention has no dropout, and in bf16 it is half as fast as two products. Those cases run here.
    """
    if not q.shape[0]:  # LayerDrop has left no clip, and the fused kernels refuse an empty batch
        return q + k + v
    keys = None if present is None else present[:, None, None]
    if not _draws_its_own(q, dropout) and not _multiplies_itself(q, dropout):
        with attention_kernels():
            return F.scaled_dot_product_attention(q, k, v, attn_mask=keys, dropout_p=dropout)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    weights = torch.softmax(
        scores if keys is None else scores.add_(torch.where(keys, 0, -torch.inf).to(scores.dtype)), dim=-1
    )
    if not dropout:
        return weights @ v
    return recomputed(lambda w, kept, v: (w * kept) @ v, weights, _kept(weights, dropout), v) / (1 - dropout)

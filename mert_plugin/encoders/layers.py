"""The building blocks that several families share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.checkpoint import checkpoint

from mert_plugin.data.batches import Dropped

# Helpers for running parts of a mixed-precision step in fp32.


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast off on the device of `like`."""
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if kind in ("cpu", "cuda") else nullcontext()


def autocast_dtype(like: Tensor) -> torch.dtype:
    """Return the dtype in which matrix products currently run on the device of `like`."""
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else like.dtype


def at_least_single(x: Tensor) -> Tensor:
    """Cast `x` to fp32, unless it is fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


# What a layer derives from its weights alone.


def of_weights(function: Callable[..., Tensor], *weights: Tensor) -> Tensor:
    """Call `function` on `weights`. While a trained model runs over many batches, it is called only once."""
    if not torch.is_grad_enabled() and not torch.compiler.is_compiling() and has_torch_function(weights):
        return handle_torch_function(of_weights, weights, function, *weights)
    return function(*weights)


def joined_linear(x: Tensor, layers: Sequence[nn.Linear]) -> Tensor:
    """Apply several linear layers to `x`, and concatenate their outputs. Plain ones share one product."""
    if any(type(layer) is not nn.Linear for layer in layers):
        return torch.cat([layer(x) for layer in layers], dim=-1)
    weight = of_weights(lambda *parts: torch.cat(parts), *(layer.weight for layer in layers))
    return F.linear(x, weight, None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]))


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call `function`, a cheap operation followed by one other. On a CPU, the backward pass recomputes the first.

    The second is not repeated, because recomputation stops once its inputs exist. A GPU is already limited by kernel
    launches, so nothing is recomputed there.
    """
    if inputs[0].is_cpu and inputs[0].requires_grad and not torch.compiler.is_compiling():
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return function(*inputs)


# Dropout, and attention with dropout. On a GPU they use torch's fused kernels.
# On a CPU, torch draws one random number for each element, on one thread; here one draw serves four elements.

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


class BatchNorm(nn.BatchNorm2d):
    """Batch normalisation whose statistics leave out padding.

    For [batch, channels, bins, frames]. Once frozen, it keeps its statistics too.
    """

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


# Shared by the Transformer and the Conformer: linear layers, and a stack with layerdrop and checkpointing.


def normal_linear(inputs: int, outputs: int, deviation: float, bias: bool) -> nn.Linear:
    """Build a linear layer with normal weights and a zero bias, skipping torch's default initialisation."""
    layer = nn.Linear(inputs, outputs, bias, device="meta").to_empty(device=torch.get_default_device())
    nn.init.normal_(layer.weight, std=deviation)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Stack(nn.Module):
    layers: nn.ModuleList
    recompute: bool

    def through_layers(
        self, x: Tensor, dropped: Dropped, states: list[Tensor] | None, present: Tensor | None, *context: object
    ) -> Tensor:
        """Run the layers, appending the first layer's input and each layer's output to `states`."""
        for index, layer in enumerate(self.layers):
            if states is not None:
                states.append(x)
            if isinstance(dropped, Tensor):
                x = torch.where(dropped[index], x, self._run(layer, x, present, *context))
            elif index not in dropped:
                x = self._run(layer, x, present, *context)
            elif isinstance(dropped, Mapping):
                clips = dropped[index]
                own = None if present is None else present.index_select(0, clips)
                x = x.index_copy(0, clips, self._run(layer, x.index_select(0, clips), own, *context))
        if states is not None:
            states.append(x)
        return x

    def _run(self, layer: nn.Module, *inputs: object) -> Tensor:
        if self.recompute and self.training:
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)

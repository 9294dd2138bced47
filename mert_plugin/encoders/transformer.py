"""HuBERT's Transformer, batch first, with fairseq's parameter names and initial weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.model import ModelOptions
from mert_plugin.data.batches import Dropped
from mert_plugin.encoders.layers import (
    Dropout,
    Stack,
    at_least_single,
    attention,
    full_precision,
    joined_linear,
    normal_linear,
    of_weights,
    recomputed,
)

# HuBERT's positional embedding: a long grouped convolution over time.


def grouped_correlation(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `conv1d` of x [batch, frames, width], padded by half the kernel, by blockwise FFT.

    Neither cuDNN nor oneDNN has a good kernel for 128 taps in groups of 48: theirs took over a third of an update.
    """
    (batch, frames, width), (_, inputs, kernel) = x.shape, weight.shape
    size, groups = 2 * kernel, width // inputs
    if torch.compiler.is_exporting():  # other runtimes have no complex matrix product
        padded = F.pad(x, (0, 0, kernel // 2, (kernel - 1) // 2))
        return F.conv1d(padded.mT, weight, groups=groups).mT.contiguous()
    hop = size - kernel + 1  # the outputs of a block that do not wrap round
    count = -(-frames // hop)
    padded = F.pad(x.mT, (kernel // 2, count * hop + kernel - 1 - frames - kernel // 2))
    blocks = torch.fft.rfft(padded.unfold(2, size, hop))  # [batch, width, blocks, frequencies]
    blocks = blocks.permute(3, 0, 2, 1).reshape(-1, batch * count, groups, inputs).transpose(1, 2)
    filters = of_weights(lambda own: torch.fft.rfft(own, size).permute(2, 0, 1).contiguous(), weight)
    mixed = (
        blocks.contiguous() @ filters.view(-1, groups, inputs, inputs).mH
    )  # [frequencies, groups, batch × blocks, outputs]
    outputs = torch.fft.irfft(mixed.permute(2, 1, 3, 0), size)[..., :hop]
    return outputs.reshape(batch, count, width, hop).mT.reshape(batch, -1, width)[:, :frames]


def _normed(length: Tensor, direction: Tensor) -> Tensor:
    direction = at_least_single(direction)
    return direction * (length * direction.square().sum(dim=(0, 1), keepdim=True).rsqrt())


class PositionalConv(nn.Module):
    """The positional convolution, with weight normalisation at each kernel position."""

    def __init__(self, width: int, kernel: int, groups: int) -> None:
        super().__init__()
        direction = torch.randn(width, width // groups, kernel) * math.sqrt(4 / (kernel * width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.weight_g = nn.Parameter(direction.square().sum(dim=(0, 1), keepdim=True).sqrt())
        self.weight_v = nn.Parameter(direction)

    def forward(self, x: Tensor) -> Tensor:
        with full_precision(x):
            weight = of_weights(_normed, self.weight_g, self.weight_v)
            return F.gelu(grouped_correlation(at_least_single(x), weight) + self.bias).to(x.dtype)


def _linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    return normal_linear(inputs, outputs, 0.02 * scale, bias=True)


class SelfAttention(nn.Module):
    def __init__(self, options: ModelOptions, init_scale: float) -> None:
        super().__init__()
        width = options.encoder_embed_dim
        self.heads, self.dropout = options.encoder_attention_heads, options.attention_dropout
        self.k_proj = _linear(width, width)
        self.v_proj = _linear(width, width, init_scale)
        self.q_proj = _linear(width, width)
        self.out_proj = _linear(width, width, init_scale)

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        qkv = joined_linear(x, (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(-1, (3, self.heads, -1)).unbind(2))
        attended = attention(q, k, v, self.dropout if self.training else 0.0, present)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class TransformerLayer(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, depth = options.encoder_embed_dim, options.encoder_layers
        init_scale = (8 * depth) ** -0.25 if options.deepnorm else 1.0
        self.residual_scale = (2 * depth) ** 0.25 if options.deepnorm else 1.0
        self.norm_first = options.layer_norm_first
        self.dropout, self.activation_dropout = Dropout(options.dropout), Dropout(options.activation_dropout)
        self.self_attn = SelfAttention(options, init_scale)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.fc1 = _linear(width, options.encoder_ffn_embed_dim, init_scale)
        self.fc2 = _linear(options.encoder_ffn_embed_dim, width, init_scale)
        self.final_layer_norm = nn.LayerNorm(width)

    def _feed_forward(self, x: Tensor) -> Tensor:
        if self.activation_dropout.p:
            return self.fc2(self.activation_dropout(F.gelu(self.fc1(x))))
        return recomputed(lambda hidden: self.fc2(F.gelu(hidden)), self.fc1(x))

    def forward(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        if self.norm_first:
            x = x + self.dropout(self.self_attn(self.self_attn_layer_norm(x), present))
            return x + self.dropout(self._feed_forward(self.final_layer_norm(x)))
        attended = self.dropout(self.self_attn(x, present))
        x = self.self_attn_layer_norm(torch.add(attended, x, alpha=self.residual_scale))
        return self.final_layer_norm(torch.add(self.dropout(self._feed_forward(x)), x, alpha=self.residual_scale))


class Transformer(Stack):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width = options.encoder_embed_dim
        self.norm_first, self.recompute = options.layer_norm_first, options.checkpoint_activations
        self.dropout = Dropout(options.dropout)
        self.pos_conv = nn.Sequential(PositionalConv(width, options.conv_pos, options.conv_pos_groups))
        self.layer_norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(TransformerLayer(options) for _ in range(options.encoder_layers))

    def forward(
        self, x: Tensor, present: Tensor | None = None, dropped: Dropped = (), states: list[Tensor] | None = None
    ) -> Tensor:
        """Encode `x` [batch, frames, width]. `present` [batch, frames] marks the frames that are not padding."""
        if present is not None:
            x = torch.where(present[..., None], x, 0)
        x = x + self.pos_conv(x)
        x = self.through_layers(self.dropout(x if self.norm_first else self.layer_norm(x)), dropped, states, present)
        return self.layer_norm(x) if self.norm_first else x

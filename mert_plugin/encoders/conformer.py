"""The family `conformer`: a fine log-mel spectrum at 25 Hz, one linear layer, and a Conformer with rotary positions."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.model import CONFORMER_HOP_SAMPLES, ModelOptions
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Dropped
from mert_plugin.dsp.framing import Framing, first_frames
from mert_plugin.dsp.spectra import FFT_SAMPLES, Examples, LogMelMagnitude
from mert_plugin.encoders.family import CONFORMER_OPTIONS, Family, register_encoder
from mert_plugin.encoders.layers import (
    Dropout,
    Stack,
    attention,
    full_precision,
    joined_linear,
    normal_linear,
    of_weights,
)

# Rotary position embeddings. Value i of a head is rotated together with value i + half the head's width.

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


def linear(inputs: int, outputs: int, scale: float = 1.0, bias: bool = False) -> nn.Linear:
    """Build a linear layer whose initial output has `scale` times the standard deviation of its input."""
    return normal_linear(inputs, outputs, scale / inputs**0.5, bias)


class FeedForward(nn.Module):
    """The Conformer's half-step feed-forward. Halving the weights, not the output, saves a backward kernel."""

    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.linear1 = linear(options.encoder_embed_dim, options.encoder_ffn_embed_dim)
        self.dropout = Dropout(options.activation_dropout)
        self.linear2 = linear(options.encoder_ffn_embed_dim, options.encoder_embed_dim, 0.5)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.dropout(F.silu(self.linear1(x)))
        if type(self.linear2) is not nn.Linear:
            return 0.5 * self.linear2(hidden)
        return F.linear(hidden, of_weights(lambda weight: 0.5 * weight.to(hidden.dtype), self.linear2.weight))


class RotaryAttention(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, self.heads = options.encoder_embed_dim, options.encoder_attention_heads
        self.dropout = options.attention_dropout
        self.q_proj, self.k_proj, self.v_proj = (linear(width, width) for _ in range(3))
        self.o_proj = linear(width, width, 0.25)

    def forward(self, x: Tensor, present: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = joined_linear(x, (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = (part.transpose(1, 2) for part in rotated(qkv.unflatten(-1, (3, self.heads, -1)), cos, sin))
        attended = attention(q, k, v, self.dropout if self.training else 0.0, present)
        return self.o_proj(attended.transpose(1, 2).flatten(2))


def depthwise(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve [batch, frames, width] over time, as a channels-last image so that no transpose is needed."""
    image, padding = x[:, None].permute(0, 3, 1, 2), (0, weight.shape[2] // 2)
    kernels = weight.flatten().view(len(weight), 1, 1, -1)  # so that the gradient has the strides that DDP expects
    return F.conv2d(image, kernels, padding=padding, groups=len(weight)).permute(0, 2, 3, 1).squeeze(1)


class Convolution(nn.Module):
    """The Conformer's convolution module, without batch norm, so that no clip depends on the rest of its batch."""

    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, kernel = options.encoder_embed_dim, options.depthwise_conv_kernel_size
        self.pointwise_conv1 = linear(width, 2 * width)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, groups=width, bias=False)
        nn.init.normal_(self.depthwise_conv.weight, std=kernel**-0.5)
        self.pointwise_conv2 = linear(width, width, 0.5)

    def forward(self, x: Tensor, present: Tensor | None) -> Tensor:
        gated, weight = F.glu(self.pointwise_conv1(x)), self.depthwise_conv.weight
        if present is not None:
            gated = torch.where(present[..., None], gated, 0)
        dtype = x.dtype if x.is_cpu else gated.dtype
        with full_precision(x):
            mixed = depthwise(gated.to(dtype), weight.to(dtype))
        return self.pointwise_conv2(F.silu(mixed))


class ConformerLayer(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, self.dropout = options.encoder_embed_dim, Dropout(options.dropout)
        self.norm_feed_forward1, self.feed_forward1 = nn.LayerNorm(width, bias=False), FeedForward(options)
        self.norm_self_att, self.self_attn = nn.LayerNorm(width, bias=False), RotaryAttention(options)
        self.norm_conv, self.conv = nn.LayerNorm(width, bias=False), Convolution(options)
        self.norm_feed_forward2, self.feed_forward2 = nn.LayerNorm(width, bias=False), FeedForward(options)
        self.norm_out = nn.LayerNorm(width, bias=False)

    def forward(self, x: Tensor, present: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.dropout(self.feed_forward1(self.norm_feed_forward1(x)))
        x = x + self.dropout(self.self_attn(self.norm_self_att(x), present, cos, sin))
        x = x + self.dropout(self.conv(self.norm_conv(x), present))
        return self.norm_out(x + self.dropout(self.feed_forward2(self.norm_feed_forward2(x))))


class Conformer(Stack):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.recompute = options.checkpoint_activations
        self._pairs = options.encoder_embed_dim // options.encoder_attention_heads // 2
        self.layers = nn.ModuleList(ConformerLayer(options) for _ in range(options.encoder_layers))
        self.out_norm = nn.LayerNorm(options.encoder_embed_dim, bias=False)

    def forward(
        self, x: Tensor, present: Tensor | None = None, dropped: Dropped = (), states: list[Tensor] | None = None
    ) -> Tensor:
        """Encode `x` [batch, frames, width]. The arguments are those of `Transformer.forward`."""
        return self.out_norm(
            self.through_layers(x, dropped, states, present, *rotation_tables(x.shape[1], self._pairs, x))
        )


# The family.


class StandardMel(nn.Module):
    """Log-mel features standardised by corpus statistics. Per-clip statistics would erase level and mean spectrum."""

    statistics: Tensor

    def __init__(self, framing: Framing, bins: int, floor: float) -> None:
        super().__init__()
        self._framing = framing
        self.log_mel = LogMelMagnitude(framing.sample_rate_hz, framing.hop_samples, bins, floor)
        self.register_buffer("statistics", torch.stack([torch.zeros(bins), torch.ones(bins)]))  # mean and deviation

    def fit_to(self, examples: Examples) -> None:
        frames = torch.cat([self.log_mel(clip[None].to(self.statistics.device))[0] for clip in examples()[1]])
        self.statistics[0] = frames.mean(dim=0)
        self.statistics[1] = frames.std().clamp(min=0.1)  # shared by all bins, or near-empty bins would be amplified

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        with full_precision(waveform):
            frames = first_frames(self.log_mel(waveform), self._framing.frames(waveform.shape[1]))
            return (frames - self.statistics[0]) / self.statistics[1]


class RotaryFamily(Family):
    """What Conformers over a mel spectrum have in common."""

    has_feature_penalty = False

    def check(self, users_keys: Collection[str] = ()) -> None:
        super().check(users_keys)
        if self.width % (2 * self.options.encoder_attention_heads):
            raise UserError("Rotary positions need heads of an even width. Change model.encoder_attention_heads.")
        if (kernel := self.options.depthwise_conv_kernel_size) % 2 == 0:
            raise UserError(f"model.depthwise_conv_kernel_size={kernel} must be odd.")

    def products(self, samples: int, frames: int, layers: int) -> int:
        options, width = self.options, self.width
        layer = 7 * width + 4 * options.encoder_ffn_embed_dim + 2 * frames + options.depthwise_conv_kernel_size
        return self.front_end_products(samples) + frames * width * (self.channels + layers * layer)

    def layer_bytes(self, frames: int, value_bytes: int) -> int:
        width, feed_forward = self.width, self.options.encoder_ffn_embed_dim
        return frames * (4 * 11 * width + value_bytes * (12 * width + 4 * feed_forward))


@register_encoder("conformer")
class ConformerFamily(RotaryFamily):
    own_options: ClassVar[tuple[str, ...]] = CONFORMER_OPTIONS
    masks_audio = True

    @property
    def framing(self) -> Framing:
        """Centred frames that end within the clip, with one sample to spare."""
        return Framing(self.sample_rate_hz, CONFORMER_HOP_SAMPLES, FFT_SAMPLES // 2 + 1, FFT_SAMPLES // 2 + 1)

    @property
    def channels(self) -> int:
        return self.options.mel_bins

    def front_end(self) -> nn.Module:
        return StandardMel(self.framing, self.channels, self.options.mel_floor)

    def entrance(self, extra_channels: int, always_project: bool) -> tuple[nn.Module, nn.Module]:
        return nn.Identity(), linear(self.channels + extra_channels, self.width, bias=True)

    def body(self) -> nn.Module:
        return Conformer(self.options)

    def front_end_bytes(self, samples: int, value_bytes: int) -> int:
        return 4 * 12 * samples

"""The family `muq`, the encoder of MuQ and of MusicFM: mel power, a 2-D subsampler, and a Conformer with batch norm.

The modules have the names of the published weights.
"""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.model import ModelOptions
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Dropped
from mert_plugin.dsp.framing import Framing, within
from mert_plugin.dsp.spectra import StandardDecibels
from mert_plugin.encoders.conformer import RotaryFamily, depthwise, rotation_tables, turned
from mert_plugin.encoders.family import MUQ_OPTIONS, register_encoder
from mert_plugin.encoders.layers import BatchNorm, Dropout, Stack, attention, autocast_dtype, full_precision, of_weights

SUBSAMPLING, NOISE_DEVIATION = 4, 0.1


def _unpadded(image: Tensor, present: Tensor | None) -> Tensor:
    """A convolution must find zeros after a clip's end, as it would if the clip were alone."""
    return image if present is None else image * present[:, None, None]


class Block(nn.Module):
    """Halves both axes of [batch, channels, bins, frames]."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, channels, 3, 2, 1), BatchNorm(channels)
        self.conv2, self.bn2 = nn.Conv2d(channels, channels, 3, 1, 1), BatchNorm(channels)
        self.conv3, self.bn3 = nn.Conv2d(inputs, channels, 3, 2, 1), BatchNorm(channels)

    def forward(self, image: Tensor, present: Tensor | None) -> Tensor:
        """`present` marks the frames of the result."""
        hidden = _unpadded(F.relu(self.bn1(self.conv1(image), present), inplace=True), present)
        both = self.bn2(self.conv2(hidden), present) + self.bn3(self.conv3(image), present)
        return _unpadded(F.relu(both, inplace=True), present)


class Subsampler(nn.Module):
    def __init__(self, options: ModelOptions, rate_hz: int) -> None:
        super().__init__()
        self.mel, channels = StandardDecibels(rate_hz, options.mel_bins), options.subsampler_channels
        self.conv = nn.ModuleList([Block(1, channels), Block(channels, channels)])

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        with full_precision(waveform):
            mel = self.mel(waveform, lengths).to(next(self.conv.parameters()).dtype)
        if (frames := None if lengths is None else lengths // self.mel.hop_samples) is not None:
            mel = mel * within(frames, mel.shape[1])[..., None]
        # Each convolution passes the layout on. Tensor cores need the channels last; a CPU in fp32 is slower so.
        image, is_plain = mel.mT.contiguous(), mel.is_cpu and autocast_dtype(mel) == torch.float32
        image = image[:, None] if is_plain else image[..., None].permute(0, 3, 1, 2)
        for block in self.conv:
            frames = None if frames is None else (frames + 1) // 2
            image = block(image, None if frames is None else within(frames, (image.shape[3] + 1) // 2))
        return image.permute(0, 3, 1, 2).flatten(2)


class MuqFeedForward(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.intermediate_dense = nn.Linear(options.encoder_embed_dim, options.encoder_ffn_embed_dim)
        self.dropout = Dropout(options.activation_dropout)
        self.output_dense = nn.Linear(options.encoder_ffn_embed_dim, options.encoder_embed_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.output_dense(self.dropout(F.silu(self.intermediate_dense(x))))


class Attention(nn.Module):
    """Unlike usual rotary attention, it rotates each head's slice of the input, before the projections."""

    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, self.heads = options.encoder_embed_dim, options.encoder_attention_heads
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (nn.Linear(width, width) for _ in range(4))
        self._dropout_share, self.dropout = options.attention_dropout, Dropout(options.attention_dropout)

    def forward(self, x: Tensor, present: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
        placed = turned(x.unflatten(-1, (self.heads, -1)), cos, sin).flatten(2)
        parts = self.linear_q(placed), self.linear_k(placed), self.linear_v(x)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = attention(q, k, v, self._dropout_share if self.training else 0.0, present)
        return self.dropout(self.linear_out(attended.transpose(1, 2).flatten(2)))


def _pointwise(x: Tensor, convolution: nn.Conv1d) -> Tensor:
    return F.linear(x, of_weights(lambda weight: weight.squeeze(2), convolution.weight))


class MuqConvolution(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width = options.encoder_embed_dim
        self.layer_norm, self.pointwise_conv1 = nn.LayerNorm(width), nn.Conv1d(width, 2 * width, 1, bias=False)
        self.depthwise_conv = nn.Conv1d(width, width, options.depthwise_conv_kernel_size, groups=width, bias=False)
        self.batch_norm, self.pointwise_conv2 = BatchNorm(width), nn.Conv1d(width, width, 1, bias=False)

    def forward(self, x: Tensor, present: Tensor | None) -> Tensor:
        gated = F.glu(_pointwise(self.layer_norm(x), self.pointwise_conv1))
        gated = gated if present is None else torch.where(present[..., None], gated, 0)
        dtype = x.dtype if x.is_cpu else gated.dtype
        with full_precision(x):
            mixed = depthwise(gated.to(dtype), self.depthwise_conv.weight.to(dtype))
        normed = self.batch_norm(mixed[:, None].permute(0, 3, 1, 2), present).permute(0, 2, 3, 1).squeeze(1)
        return _pointwise(F.silu(normed), self.pointwise_conv2)


class Layer(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        width, self.dropout = options.encoder_embed_dim, Dropout(options.dropout)
        self.ffn1_layer_norm, self.ffn1 = nn.LayerNorm(width), MuqFeedForward(options)
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(width), Attention(options)
        self.conv_module = MuqConvolution(options)
        self.ffn2_layer_norm, self.ffn2 = nn.LayerNorm(width), MuqFeedForward(options)
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, present: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
        x = x.add(self.dropout(self.ffn1(self.ffn1_layer_norm(x))), alpha=0.5)
        x = x + self.self_attn(self.self_attn_layer_norm(x), present, cos, sin)
        x = x + self.dropout(self.conv_module(x, present))
        return self.final_layer_norm(x.add(self.dropout(self.ffn2(self.ffn2_layer_norm(x))), alpha=0.5))


class Layers(Stack):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        self.recompute, self.dropout = options.checkpoint_activations, Dropout(options.dropout)
        self._pairs = options.encoder_embed_dim // options.encoder_attention_heads // 2
        self.layers = nn.ModuleList(Layer(options) for _ in range(options.encoder_layers))
        self.layer_norm = nn.LayerNorm(options.encoder_embed_dim)

    def forward(
        self, x: Tensor, present: Tensor | None = None, dropped: Dropped = (), states: list[Tensor] | None = None
    ) -> Tensor:
        """Encode `x` [batch, frames, width]. The arguments are those of `Transformer.forward`."""
        tables = rotation_tables(x.shape[1], self._pairs, x)
        return self.layer_norm(self.through_layers(self.dropout(x), dropped, states, present, *tables))


@register_encoder("muq")
class MuqFamily(RotaryFamily):
    own_options = MUQ_OPTIONS
    has_mask_embedding = False
    has_batch_norm = True

    def check(self, users_keys: Collection[str] = ()) -> None:
        super().check(users_keys)
        if self.options.mel_bins % SUBSAMPLING or self.options.feature_extractor_cqt:
            raise UserError(f"The muq encoder takes no CQT, and model.mel_bins must be a multiple of {SUBSAMPLING}.")

    @property
    def framing(self) -> Framing:
        """A frame is centred on the first of its four mel frames, and needs only that one."""
        hop = StandardDecibels.HOP_SAMPLES
        return Framing(self.sample_rate_hz, SUBSAMPLING * hop, hop, hop)

    @property
    def channels(self) -> int:
        return self.options.subsampler_channels * self.options.mel_bins // SUBSAMPLING

    def masked_audio(self, waveform: Tensor, is_masked: Tensor, training: bool) -> Tensor:
        """Noise replaces the hop that begins at each masked frame. Every validation hears the same noise."""
        hop, samples = self.framing.hop_samples, waveform.shape[1]
        if training:
            noise = torch.randn_like(waveform)
        else:
            noise = torch.randn(samples, generator=torch.Generator().manual_seed(0)).to(waveform)
        frames = (torch.arange(samples, device=waveform.device) // hop).clamp(max=is_masked.shape[1] - 1)
        return torch.where(is_masked.index_select(1, frames), NOISE_DEVIATION * noise, waveform)

    def front_end(self) -> nn.Module:
        return Subsampler(self.options, self.sample_rate_hz)

    def entrance(self, extra_channels: int, always_project: bool) -> tuple[nn.Module, nn.Module]:
        return nn.Identity(), nn.Linear(self.channels, self.width)

    def body(self) -> nn.Module:
        return Layers(self.options)

    def front_end_products(self, samples: int) -> int:
        """The first block has four times as many places as the second, but two of its convolutions have one input."""
        channels = self.options.subsampler_channels
        return self.framing.frames(samples) * self.channels * 9 * (4 * (2 + channels) + 3 * channels)

    def front_end_bytes(self, samples: int, value_bytes: int) -> int:
        """Each block keeps five images, and the backward pass has two more of the first block's size."""
        return self.framing.frames(samples) * self.channels * (4 * 7 + 5) * value_bytes

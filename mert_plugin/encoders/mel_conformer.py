"""The family `conformer`: a fine log-mel spectrum at 25 Hz, one linear layer, and a Conformer."""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor, nn

from mert_plugin.config.model import CONFORMER_HOP_SAMPLES
from mert_plugin.core.errors import UserError
from mert_plugin.dsp.framing import Framing, first_frames
from mert_plugin.dsp.spectra import FFT_SAMPLES, Examples, LogMelMagnitude
from mert_plugin.encoders.conformer import Conformer, linear
from mert_plugin.encoders.family import CONFORMER_OPTIONS, Family, register_encoder
from mert_plugin.encoders.layers import full_precision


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

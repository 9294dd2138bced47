"""An encoder family: patches of the waveform, through one linear layer."""

from torch import Tensor, nn

from mert_plugin.dsp.framing import Framing
from mert_plugin.encoders import Family, register_encoder

HOP_SAMPLES, WINDOW_SAMPLES = 480, 960  # 50 frames a second


class Patches(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(WINDOW_SAMPLES, channels)

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.linear(waveform.unfold(1, WINDOW_SAMPLES, HOP_SAMPLES)).abs()


@register_encoder("patches")
class PatchFamily(Family):
    channels = 64

    @property
    def framing(self) -> Framing:
        return Framing(self.sample_rate_hz, HOP_SAMPLES, WINDOW_SAMPLES)

    def front_end(self) -> nn.Module:
        return Patches(self.channels)

    def front_end_products(self, samples: int) -> int:
        return self.framing.frames(samples) * WINDOW_SAMPLES * self.channels

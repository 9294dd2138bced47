"""The family `melspec`: log-mel frames in place of the convolutions."""

from torch import Tensor, nn

from mert_plugin.dsp.framing import Framing
from mert_plugin.dsp.mel import MEL_BINS, LogMel
from mert_plugin.encoders.family import TRANSFORMER_OPTIONS, Family, register_encoder
from mert_plugin.encoders.layers.precision import full_precision

HOP_SAMPLES = 320


class MelFrontEnd(nn.Module):
    def __init__(self, rate_hz: int) -> None:
        super().__init__()
        self.log_mel = LogMel(rate_hz, HOP_SAMPLES)

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        with full_precision(waveform):
            return self.log_mel(waveform)[:, :-1]


@register_encoder("melspec")
class LogMelFamily(Family):
    own_options = TRANSFORMER_OPTIONS
    has_feature_penalty = False
    channels = MEL_BINS

    @property
    def framing(self) -> Framing:
        return Framing(self.sample_rate_hz, HOP_SAMPLES, HOP_SAMPLES)

    def front_end(self) -> nn.Module:
        return MelFrontEnd(self.sample_rate_hz)

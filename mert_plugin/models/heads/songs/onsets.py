"""Predicting where notes and strokes begin: the spectral flux of the clean audio, in a few bands."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.dsp.framing import within
from mert_plugin.models.heads.base import Head, HeadSetup
from mert_plugin.models.heads.encoded import Encoded
from mert_plugin.models.heads.registry import register_head

_FFT_SAMPLES = 1024
_BAND_EDGES_HZ = (200.0, 1000.0, 4000.0)
_RATE_HZ = 50  # the target has about so many steps in a second, and at least one for each frame
_LEAST_DEVIATION = 0.02  # so that the flux of a steady sound is not magnified


@register_head("onsets")
class OnsetHead(Head):
    """It predicts all frames, so a masked frame's onsets must be inferred from the rhythm around it."""

    window: Tensor
    bands: Tensor

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        framing = setup.family.framing
        finer = max(1, round(_RATE_HZ / framing.rate_hz))
        self._steps_per_frame = finer if framing.hop_samples % finer == 0 else 1
        self._hop_samples = framing.hop_samples // self._steps_per_frame
        self._lead_samples = _FFT_SAMPLES // 2 + self._hop_samples - round(framing.first_middle)
        frequencies = torch.fft.rfftfreq(_FFT_SAMPLES, 1 / framing.sample_rate_hz)
        edges = torch.tensor([-1.0, *(edge for edge in _BAND_EDGES_HZ if edge < framing.sample_rate_hz / 2), torch.inf])
        bands = ((frequencies[:, None] > edges[:-1]) & (frequencies[:, None] <= edges[1:])).float()
        self.register_buffer("window", torch.hann_window(_FFT_SAMPLES), persistent=False)
        self.register_buffer("bands", bands / bands.sum(dim=0), persistent=False)
        self.linear = nn.Linear(setup.family.width, self._steps_per_frame * bands.shape[1])

    def target(self, waveform: Tensor, frames: int, lengths: Tensor | None = None) -> Tensor:
        """Return the flux [clips, frames, steps × bands], standardised in each clip over its `lengths` frames."""
        steps, hop = frames * self._steps_per_frame, self._hop_samples
        padded = F.pad(waveform.to(self.window.dtype), (self._lead_samples, _FFT_SAMPLES + self._steps_per_frame * hop))
        spectrum = torch.fft.rfft(padded.unfold(1, _FFT_SAMPLES, hop)[:, : steps + 1] * self.window)
        real, imaginary = torch.view_as_real(spectrum).square().unbind(-1)
        flux = torch.log1p(10 * (real + imaginary)).diff(dim=1).clamp(min=0) @ self.bands / 2
        is_counted = (torch.arange(steps, device=flux.device) >= 2)[None]  # the cut at a crop's start is no onset
        if lengths is not None:
            is_counted = is_counted & within(lengths * self._steps_per_frame, steps)
        shares = (is_counted / is_counted.sum(dim=1, keepdim=True).clamp(min=1))[..., None]
        centred = (flux - (flux * shares).sum(dim=1, keepdim=True)) * is_counted[..., None]
        deviation = (centred.square() * shares).sum(dim=1, keepdim=True).sqrt()
        return (centred / (deviation + _LEAST_DEVIATION)).reshape(flux.shape[0], frames, -1)

    def forward(self, encoded: Encoded) -> Tensor:
        states = encoded.layers[self.options.layer]
        target = self.target(encoded.batch.source, states.shape[1], encoded.frames)
        return encoded.mean((self.linear(states) - target).square().mean(dim=2))

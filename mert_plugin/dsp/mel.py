"""Log-mel spectrograms: of power, of magnitudes for MERT_fast, and in decibels for MuQ."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from mert_plugin.dsp.cqt import LOWEST_HZ
from mert_plugin.dsp.fitting import Examples
from mert_plugin.dsp.products import plain_linear

MEL_BINS = 120
FFT_SAMPLES = 2048
POWER_FLOOR = 1e-5
_BAND_BINS = 32


def mel_filters(rate_hz: int, bins: int = MEL_BINS) -> np.ndarray:
    """Build a filterbank [FFT bins, mel bins] of unit-height triangles, evenly spaced on the HTK mel scale."""
    low, high = np.log1p(np.array([LOWEST_HZ, rate_hz / 2]) / 700)
    corners = 700 * np.expm1(np.linspace(low, high, bins + 2))
    frequencies = np.fft.rfftfreq(FFT_SAMPLES, 1 / rate_hz)
    return np.stack([np.interp(frequencies, corners[i : i + 3], [0, 1, 0]) for i in range(bins)], axis=1)


class LogMel(nn.Module):
    window: Tensor
    filters: Tensor
    has_exact_fft = False  # see `set_exact_fft`

    def __init__(self, rate_hz: int, hop_samples: int, bins: int = MEL_BINS) -> None:
        super().__init__()
        self.hop_samples = hop_samples
        window = torch.hann_window(FFT_SAMPLES).clone()  # torch gives a view, of which torch.export.save would warn
        self.register_buffer("window", window, persistent=False)
        self.register_buffer("filters", torch.tensor(mel_filters(rate_hz, bins), dtype=torch.float32), persistent=False)

    def spectrum(self, waveform: Tensor, margin: int = FFT_SAMPLES // 2) -> Tensor:
        exact = torch.promote_types(waveform.dtype, torch.float32)  # there is no FFT in half precision
        padded = nn.functional.pad(waveform.to(exact), (margin, margin))
        frames = padded.unfold(1, FFT_SAMPLES, self.hop_samples) * self.window
        if not self.has_exact_fft or frames.is_mps:  # Apple's GPUs have no float64
            return torch.fft.rfft(frames)
        return torch.view_as_complex(torch.view_as_real(torch.fft.rfft(frames.double())).to(frames.dtype))

    def power(self, waveform: Tensor, margin: int = FFT_SAMPLES // 2) -> Tensor:
        real, imaginary = torch.view_as_real(self.spectrum(waveform, margin)).square().unbind(-1)
        return plain_linear(real + imaginary, self.filters.to(real.dtype).T)

    def forward(self, waveform: Tensor) -> Tensor:
        """Map audio [batch, samples] to log power [batch, samples // hop + 1, bins], in centred frames."""
        return torch.log(self.power(waveform) + POWER_FLOOR)


class LogMelMagnitude(LogMel):
    """A log-mel spectrogram of magnitudes instead of power."""

    def __init__(self, rate_hz: int, hop_samples: int, bins: int, floor: float) -> None:
        super().__init__(rate_hz, hop_samples, bins)
        self.floor = floor
        filters, self._bands = mel_filters(rate_hz, bins), []
        for first in range(0, bins, _BAND_BINS):  # neighbouring filters are zero outside a few FFT bins
            used = np.flatnonzero(filters[:, first : first + _BAND_BINS].any(axis=1))
            self._bands.append((slice(int(used[0]), int(used[-1]) + 1), slice(first, first + _BAND_BINS)))

    def forward(self, waveform: Tensor) -> Tensor:
        spectrum = self.spectrum(waveform)
        if spectrum.is_cpu and not spectrum.requires_grad and not torch.compiler.is_compiling():
            magnitude = torch.from_numpy(np.abs(spectrum.numpy()))  # ten times as fast as torch's
        else:
            magnitude = torch.linalg.vector_norm(torch.view_as_real(spectrum), dim=-1)
        parts = [magnitude[..., rows] @ self.filters[rows, bins].to(magnitude.dtype) for rows, bins in self._bands]
        return torch.log(torch.cat(parts, dim=-1) + self.floor)


class StandardDecibels(LogMel):
    """MuQ's input: mel power from 0 Hz in decibels, less one mean of the corpus and divided by one deviation."""

    HOP_SAMPLES = 240
    statistics: Tensor

    def __init__(self, rate_hz: int, bins: int) -> None:
        super().__init__(rate_hz, self.HOP_SAMPLES, bins)
        # In float32, as the published filters were computed.
        corners = 700 * (10 ** (torch.linspace(0, 2595 * math.log10(1 + rate_hz / 1400), bins + 2) / 2595) - 1)
        distances, widths = corners - torch.linspace(0, rate_hz // 2, FFT_SAMPLES // 2 + 1)[:, None], corners.diff()
        self.filters = torch.minimum(-distances[:, :-2] / widths[:-1], distances[:, 2:] / widths[1:]).clamp(min=0)
        self.register_buffer("statistics", torch.tensor([0.0, 1.0]))

    def decibels(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Map audio to [batch, samples // hop, bins]. Each clip is reflected at its own two ends."""
        samples, half = waveform.shape[1], FFT_SAMPLES // 2
        places = torch.arange(-half, samples + half - self.hop_samples, device=waveform.device).abs()[None]
        last = samples - 1 if lengths is None else lengths[:, None] - 1
        places = (last - (places - last).abs()).clamp(min=0).expand(waveform.shape[0], -1)
        return 10 * self.power(waveform.gather(1, places), margin=0).clamp(min=1e-10).log10()

    def fit_to(self, examples: Examples) -> None:
        values = torch.cat([self.decibels(clip[None].to(self.statistics.device))[0] for clip in examples()[1]])
        self.statistics[0], self.statistics[1] = values.mean(), values.std().clamp(min=0.1)

    def forward(self, waveform: Tensor, lengths: Tensor | None = None) -> Tensor:
        return (self.decibels(waveform, lengths) - self.statistics[0]) / self.statistics[1]


def set_exact_fft(model: nn.Module, is_exact: bool) -> None:
    """Choose whether the model's spectrograms take their FFT in float64.

    In float32, the rounding errors of a frame's loud bins land in its empty ones, where the logarithm magnifies them.
    They differ between FFT libraries, and move a model's features by up to 1e-3. Training does not mind that.
    """
    for module in model.modules():
        if isinstance(module, LogMel):
            module.has_exact_fft = is_exact

"""The log-mel spectrogram behind the BEST-RQ labels, the log-mel front end and the offline teachers."""

import numpy as np
import torch
from torch import Tensor, nn

from mert_plugin.dsp.cqt import LOWEST_HZ

MEL_BINS = 120
FFT_SAMPLES = 2048
POWER_FLOOR = 1e-5


def mel_filters(rate_hz: int) -> np.ndarray:
    """[FFT bins, mel bins]: triangles of height one, evenly spaced on the HTK mel scale."""
    low, high = np.log1p(np.array([LOWEST_HZ, rate_hz / 2]) / 700)
    corners = 700 * np.expm1(np.linspace(low, high, MEL_BINS + 2))
    frequencies = np.fft.rfftfreq(FFT_SAMPLES, 1 / rate_hz)
    return np.stack([np.interp(frequencies, corners[i : i + 3], [0, 1, 0]) for i in range(MEL_BINS)], axis=1)


class LogMel(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, rate_hz: int, hop_samples: int) -> None:
        super().__init__()
        self.hop_samples = hop_samples
        self.register_buffer("window", torch.hann_window(FFT_SAMPLES), persistent=False)
        self.register_buffer("filters", torch.tensor(mel_filters(rate_hz), dtype=torch.float32), persistent=False)

    def forward(self, waveform: Tensor) -> Tensor:
        """[batch, samples] to the natural log of power, [batch, samples // hop + 1, 120], in centred frames."""
        exact = torch.promote_types(waveform.dtype, torch.float32)  # there is no FFT in half precision
        padded = nn.functional.pad(waveform.to(exact), (FFT_SAMPLES // 2, FFT_SAMPLES // 2))
        spectrum = torch.fft.rfft(padded.unfold(1, FFT_SAMPLES, self.hop_samples) * self.window)
        real, imaginary = torch.view_as_real(spectrum).square().unbind(-1)
        return torch.log((real + imaginary) @ self.filters.to(exact) + POWER_FLOOR)

"""The spectra of transformers' feature extractors, computed in torch so that they run on the model's device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mert_plugin.encoders.layers.precision import full_precision

KALDI_WINDOW_SAMPLES, KALDI_HOP_SAMPLES, _KALDI_FFT_SAMPLES = 400, 160, 512
_PREEMPHASIS, _LOWEST_HZ, _MEL_CORNER_HZ = 0.97, 20, 700


class _MelFilters:
    """Holds filters outside any module, so that casting the model to half precision leaves them exact."""

    def __init__(self, filters: np.ndarray) -> None:
        self._filters = torch.from_numpy(filters).float()

    def __call__(self, spectrum: Tensor) -> Tensor:
        """Turn a complex spectrum [..., frequencies] into mel power [..., bins]."""
        self._filters = self._filters.to(spectrum.device)
        with full_precision(spectrum):
            return spectrum.abs().square() @ self._filters


class WhisperSpectrum:
    def __init__(self, filters: np.ndarray, fft_samples: int, hop_samples: int) -> None:
        self._mel, self._fft_samples, self._hop_samples = _MelFilters(filters), fft_samples, hop_samples

    def __call__(self, waveform: Tensor) -> Tensor:
        """Turn [batch, samples] into log-mel features [batch, bins, frames], with a range of 80 dB in each clip."""
        window = torch.hann_window(self._fft_samples, device=waveform.device)
        spectrum = torch.stft(waveform, self._fft_samples, self._hop_samples, window=window, return_complex=True)
        bels = self._mel(spectrum[..., :-1].mT).clamp(min=1e-10).log10().mT
        return bels.maximum(bels.amax(dim=(1, 2), keepdim=True) - 8) / 4 + 1


class KaldiSpectrum:
    def __init__(self, sample_rate_hz: int, bins: int, window_power: float) -> None:
        """The window is a Hann window raised to `window_power`. Kaldi's Povey window has 0.85."""
        mels = np.log1p(np.fft.rfftfreq(_KALDI_FFT_SAMPLES, 1 / sample_rate_hz) / _MEL_CORNER_HZ)
        edges, step = np.linspace(np.log1p(_LOWEST_HZ / _MEL_CORNER_HZ), mels[-1], bins + 2, retstep=True)
        self._mel = _MelFilters((1 - np.abs(mels[:, None] - edges[1:-1]) / step).clip(0))  # triangles on the mel scale
        self._window_power = window_power

    def __call__(self, waveform: Tensor) -> Tensor:
        """Turn [batch, samples] into Kaldi's log filter bank energies, [batch, frames, bins]."""
        frames = waveform.unfold(1, KALDI_WINDOW_SAMPLES, KALDI_HOP_SAMPLES)
        frames = frames - frames.mean(dim=-1, keepdim=True)
        frames = frames - _PREEMPHASIS * F.pad(frames, (1, 0), mode="replicate")[..., :-1]
        window = torch.hann_window(KALDI_WINDOW_SAMPLES, periodic=False, device=waveform.device) ** self._window_power
        energies = self._mel(torch.fft.rfft(frames * window, _KALDI_FFT_SAMPLES))
        return energies.clamp(min=torch.finfo(torch.float32).eps).log()

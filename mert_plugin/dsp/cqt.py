"""The constant-Q magnitudes of nnAudio's `CQT`, at a small fraction of its cost.

nnAudio convolves every bin with a kernel as long as the lowest bin's. Here each octave uses only the hops that its own
kernels cover. Within one hop those kernels are narrow-band, so a few basis vectors span them all. The audio is
projected onto these first, which shortens the long low-frequency kernels most.
"""

import functools
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.dsp.products import plain_linear

LOWEST_HZ = 32.7
OCTAVES = 7
_SHORT_HOP = 320  # the basis grows with the hop, so a long hop is split into several of these
_DROPPED_ENERGY = 1e-13  # share of an octave's kernel energy that its basis may miss


def _kernels(frequencies_hz: np.ndarray, lengths: np.ndarray, rate_hz: int, hop: int) -> np.ndarray:
    """Build CQT kernels [2 × bins, hops, hop]: real parts, then imaginary, centred on the middle hop's start."""
    half = hop * int(np.ceil((lengths.max() / 2 + 1) / hop))
    kernels = np.zeros((len(lengths), 2 * half), complex)
    for kernel, frequency, length in zip(kernels, frequencies_hz, lengths):
        times = np.arange(-length // 2, length // 2)
        window = np.hanning(length + 1)[:-1]
        kernel[half + times] = (
            window / window.sum() * np.sqrt(length) * np.exp(2j * np.pi * frequency / rate_hz * times)
        )
    return np.concatenate([kernels.real, kernels.imag]).reshape(2 * len(lengths), -1, hop)


@functools.lru_cache(maxsize=4)
def _octaves(bins: int, rate_hz: int, hop: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each octave's basis [hop, rank], and its kernels in that basis [hops × rank, 2 × bins]."""
    per_octave = bins // OCTAVES
    frequencies = LOWEST_HZ * 2.0 ** (np.arange(bins) / per_octave)
    lengths = np.ceil(rate_hz / (2 ** (1 / per_octave) - 1) / frequencies).astype(int)
    octaves = []
    for first in range(0, bins, per_octave):
        kernels = _kernels(frequencies[first : first + per_octave], lengths[first : first + per_octave], rate_hz, hop)
        rows = kernels.reshape(-1, hop)
        energies, vectors = np.linalg.eigh(rows.T @ rows)
        basis = vectors[:, np.cumsum(energies.clip(0)) > _DROPPED_ENERGY * energies.sum()]
        octaves.append((basis, (rows @ basis).reshape(len(kernels), -1).T))
    return octaves


class _Octave(nn.Module):
    basis: Tensor
    kernels: Tensor

    def __init__(self, basis: np.ndarray, kernels: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("basis", torch.tensor(basis, dtype=torch.float32).contiguous(), persistent=False)
        self.register_buffer("kernels", torch.tensor(kernels, dtype=torch.float32).contiguous(), persistent=False)

    def forward(self, hops: Tensor, stride: int) -> Tensor:
        """Map [batch, hops, hop] to magnitudes [batch, frames, bins], with a frame every `stride` hops."""
        span, rank = self.kernels.shape[0], self.basis.shape[1]
        projected = F.pad(plain_linear(hops, self.basis.T).flatten(1), (span // 2, span // 2 - rank))
        spans = projected.unfold(1, span, rank * stride).contiguous()
        return torch.hypot(*plain_linear(spans, self.kernels.T).chunk(2, dim=-1))

    def convolved(self, padded: Tensor, stride: int) -> Tensor:
        """Compute the same from audio [batch, 1, samples] by convolutions, which can be exported for any length."""
        hop, rank = self.basis.shape
        kernels = self.kernels.unflatten(0, (-1, rank)).permute(2, 1, 0)
        projected = F.conv1d(padded, self.basis.T[:, None], stride=hop)
        reach = kernels.shape[2] // 2
        parts = F.conv1d(F.pad(projected, (reach, reach - 1)), kernels, stride=stride).mT.contiguous()
        real, imaginary = parts.square().chunk(2, dim=-1)
        return (real + imaginary).sqrt()


class ConstantQ(nn.Module):
    """A CQT over seven octaves from 32.7 Hz, with a Hann window, centred frames and zero padding."""

    def __init__(self, bins: int, rate_hz: int, hop_samples: int) -> None:
        super().__init__()
        self._stride = hop_samples // _SHORT_HOP if hop_samples % _SHORT_HOP == 0 else 1
        self._hop = hop_samples // self._stride
        self.octaves = nn.ModuleList(_Octave(*octave) for octave in _octaves(bins, rate_hz, self._hop))

    def forward(self, waveform: Tensor) -> Tensor:
        """Map audio [batch, samples] to magnitudes [batch, samples // hop + 1, bins]."""
        hop, waveform = self._hop, waveform.to(cast(_Octave, self.octaves[0]).basis.dtype)
        if torch.compiler.is_exporting():
            padded = F.pad(waveform, (0, hop))[:, None]
            return torch.cat([cast(_Octave, octave).convolved(padded, self._stride) for octave in self.octaves], dim=-1)
        hops = F.pad(waveform, (0, hop - waveform.shape[1] % hop)).unflatten(1, (-1, hop))
        return torch.cat([octave(hops, self._stride) for octave in self.octaves], dim=-1)

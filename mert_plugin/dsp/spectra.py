"""Spectra and resampling in torch, on the device that holds the audio."""

import functools
import math
from collections.abc import Iterator
from typing import Protocol, cast, runtime_checkable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`. On a CPU it uses oneDNN where it can, which on AMD's is twice as fast as torch's MKL."""
    is_learnt = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias))
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_learnt or not is_plain or torch.compiler.is_compiling() or not torch.backends.mkldnn.is_available():
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, None if bias is None else bias.contiguous(), "none", [], "")


# Modules that are fitted to the corpus once, before training, and keep the result in buffers.


class Examples(Protocol):
    def __call__(self, seconds: float = 0, /) -> tuple[int, Iterator[Tensor]]:
        """Return a count and that many training clips [samples], totalling at least `seconds` if the corpus allows."""


@runtime_checkable
class Fitted(Protocol):
    def fit_to(self, examples: Examples) -> None: ...

    def state_dict(self) -> dict[str, Tensor]: ...


def fitted_tensors(model: nn.Module) -> dict[Fitted, list[str]]:
    """Return each `Fitted` module of `model`, with the names of its tensors in the model's state dict."""
    return {
        module: [f"{name}.{key}" for key in module.state_dict()]
        for name, module in model.named_modules()
        if isinstance(module, Fitted)
    }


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
    """A CQT over seven octaves from 32.7 Hz, with a Hann window, centred frames and zero padding.

    The constant-Q magnitudes of nnAudio's `CQT`, at a small fraction of its cost. nnAudio convolves every bin with a
    kernel as long as the lowest bin's. Here each octave uses only the hops that its own kernels cover. Within one hop
    those kernels are narrow-band, so a few basis vectors span them all. The audio is projected onto these first, which
    shortens the long low-frequency kernels most.
    """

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


# Log-mel spectrograms: of power, of magnitudes for MERT_fast, and in decibels for MuQ.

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


_ZERO_CROSSINGS = 24  # of the sinc, to each side
_KAISER_BETA = 8.0  # 80 dB down in the stop band
_CUTOFF = 0.92  # of the lower Nyquist frequency


class Resampler(nn.Module):
    """Changing the sample rate of a batch on the device that holds it.

    A polyphase filter of windowed sincs. The first output sample lies at the time of the first input sample.
    """

    filters: Tensor

    def __init__(self, from_hz: int, to_hz: int) -> None:
        super().__init__()
        common = math.gcd(from_hz, to_hz)
        self._down, self._up = from_hz // common, to_hz // common
        cutoff = _CUTOFF * min(1, to_hz / from_hz)
        self._reach = math.ceil(_ZERO_CROSSINGS / cutoff)
        phases = torch.arange(self._up, dtype=torch.float64)[:, None] * self._down / self._up
        distances = torch.arange(-self._reach, self._reach + self._down) - phases
        spread = (1 - (distances / self._reach).square()).clamp(min=0).sqrt()
        window = torch.special.i0(_KAISER_BETA * spread) / torch.special.i0(torch.tensor(_KAISER_BETA))
        filters = cutoff * torch.sinc(cutoff * distances) * window * (spread > 0)
        self.register_buffer("filters", filters.float()[:, None], persistent=False)

    def samples(self, count: Tensor) -> Tensor:
        """The length of the output for inputs of `count` samples."""
        return count * self._up // self._down

    def forward(self, waveform: Tensor) -> Tensor:
        """From [clips, samples] to [clips, samples at the new rate]."""
        if self._up == self._down:
            return waveform
        padded = F.pad(waveform, (self._reach, self._reach + self._down))[:, None]
        blocks = F.conv1d(padded, self.filters, stride=self._down)
        return blocks.mT.flatten(1)[:, : waveform.shape[1] * self._up // self._down]

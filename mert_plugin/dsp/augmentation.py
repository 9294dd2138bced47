"""How training changes its input: masks, mixup, transposition and playback."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mert_plugin.config.fields import Steps
from mert_plugin.config.model import ModelOptions
from mert_plugin.dsp.framing import Framing
from mert_plugin.dsp.spectra import plain_linear

# HuBERT's span masks, and MuQ's block masks.


def span_mask(rng: np.random.Generator, clips: int, frames: int, prob: float, length: int) -> np.ndarray:
    """Draw a mask [clips, frames], true where masked, distributed as fairseq's `compute_mask_indices`.

    Spans may overlap. Frames are then unmasked at random until every clip has the same number of masked frames.
    """
    mask = np.zeros((clips, frames + length), bool)
    for row in mask:
        spans = min(frames, max(2, int(prob * frames / length + rng.random())))
        starts = rng.choice(min(frames, max(frames - length, spans + 1)), spans, replace=False)
        row[(starts[:, None] + np.arange(length)).ravel()] = True
    mask = np.ascontiguousarray(mask[:, :frames])
    fewest = mask.sum(axis=1).min()
    for row in mask:
        masked = np.flatnonzero(row)
        row[rng.choice(masked, len(masked) - fewest, replace=False)] = False
    return mask


def block_mask(rng: np.random.Generator, clips: int, frames: int, prob: float, length: int) -> np.ndarray:
    """Draw a mask [clips, frames] of whole, aligned blocks. Each clip has at least one, so that it has a loss."""
    draws = rng.random((clips, frames // length))
    blocks = (draws < prob) | (draws == draws.min(axis=1, keepdims=True, initial=1))
    return np.pad(blocks.repeat(length, axis=1), ((0, 0), (0, frames % length)))


def most_masked(frames: int, prob: float, length: int) -> int:
    """Return an upper bound on the masked frames in one clip of `span_mask`."""
    return min(frames, length * max(2, int(prob * frames / length) + 1))


# In-batch mixup: excerpts of other clips are added at random positions.


def draw_excerpts(
    rng: np.random.Generator, clips: int, samples: int, prob: float, counts: tuple[int, int], lengths: tuple[int, int]
) -> np.ndarray:
    """Draw [max excerpts, 3, clips]: source start in the flat batch, start in the clip, and length (0 for none)."""
    shape = (counts[1] if clips > 1 and prob > 0 else 0, clips)
    count = rng.integers(*counts, clips, endpoint=True) * (rng.random(clips) < prob)
    length = np.minimum(rng.integers(*lengths, shape, endpoint=True), samples)
    other = (np.arange(clips) + rng.integers(1, max(clips, 2), shape)) % clips
    source, place = rng.integers(0, samples - length, (2, *shape), endpoint=True)
    return np.stack([other * samples + source, place, length * (np.arange(shape[0])[:, None] < count)], axis=1)


def add_excerpts(waveform: Tensor, excerpts: Tensor, volume: float) -> Tensor:
    """Return a copy of `waveform` [clips, samples] with the excerpts mixed in."""
    samples, (source, place, length) = waveform.shape[1], excerpts.unbind(1)
    windows = F.pad(volume * waveform.flatten(), (samples, samples)).unfold(0, samples, 1)
    times = torch.arange(samples, device=waveform.device)
    is_covered = (times >= place[..., None]) & (times < (place + length)[..., None])
    for one_for_each_clip in torch.where(is_covered, windows[source - place + samples], 0):
        waveform = waveform + one_for_each_clip
    return waveform


@dataclass(frozen=True)
class Corruption:
    """Input corruption for training: masks and mixup. Loader workers draw them, so the step needs no NumPy."""

    framing: Framing
    labels_per_frame: float
    mask_probs: Steps  # a schedule over the update number
    mask_lengths: Steps
    valid_mask: tuple[float, int]
    mixture_prob: float
    excerpt_counts: tuple[int, int]
    excerpt_lengths: tuple[int, int]
    excerpt_volume: float
    masks: bool = True  # False in fine-tuning
    pairs: bool = False  # whether crops come in pairs from one track
    blocks: bool = False  # whether masks are MuQ's, under which clips differ in how much is masked

    @classmethod
    def of(cls, options: ModelOptions, framing: Framing, label_rate_hz: float) -> "Corruption":
        return cls(
            framing,
            label_rate_hz * framing.hop_samples / framing.sample_rate_hz,
            options.mask_probs,
            options.mask_lengths,
            (options.valid_mask_prob or options.mask_prob, options.valid_mask_length or options.mask_length),
            options.mixture_prob,
            options.mixup_range("inbatch_noise_augment_number_range"),
            options.mixup_range("inbatch_noise_augment_len_range"),
            options.inbatch_noise_augment_volume,
            blocks=options.mask_blocks,
        )

    @property
    def shortest_samples(self) -> int:
        """The shortest crop that can be trained on, which must have room for two mask spans."""
        longest = max(*self.mask_lengths.values, self.valid_mask[1]) if self.masks else 1
        return self.framing.window_samples + self.framing.hop_samples * (longest + 2)

    def frames(self, samples: int, labels: int | None = None) -> int:
        """Return a crop's number of encoder frames, limited to those that its `labels` cover."""
        frames = self.framing.frames(samples)
        return frames if labels is None else min(frames, int(labels / self.labels_per_frame))

    def most_masked(self, frames: int) -> int:
        """Return the most frames that can be masked at any update, so that a captured step keeps its shapes."""
        if self.blocks:
            return frames
        return max(most_masked(frames, p, n) for p in self.mask_probs.values for n in self.mask_lengths.values)

    def mask(self, rng: np.random.Generator, clips: int, frames: int, updates: int | None = 0) -> np.ndarray:
        """Draw a mask [clips, frames] with the settings at `updates`, or the validation settings if that is None."""
        spans = self.valid_mask if updates is None else (self.mask_probs.at(updates), self.mask_lengths.at(updates))
        return (block_mask if self.blocks else span_mask)(rng, clips, frames, *spans)

    def padded_mask(
        self, rng: np.random.Generator, frames: Sequence[int], size: int, updates: int | None
    ) -> np.ndarray:
        """Draw a mask [clips, size] for clips of different lengths, each masked independently of the others."""
        is_masked = np.zeros((len(frames), size), bool)
        for row, count in zip(is_masked, frames):
            row[:count] = self.mask(rng, 1, count, updates)[0]
        return is_masked

    def excerpts(self, rng: np.random.Generator, clips: int, samples: int) -> np.ndarray:
        """Draw the mixup excerpts for `add_excerpts`. The result is empty if mixup is off."""
        return draw_excerpts(rng, clips, samples, self.mixture_prob, self.excerpt_counts, self.excerpt_lengths)


# Transpose each clip of a batch by resampling, as on a tape: pitch and tempo change together.
# A clip's speed is `step / BLOCK`, so every block of output is its input times the same matrix of windowed sincs. The
# whole batch is then one batched matrix product.

BLOCK = 256  # output samples; one step more is about 7 cents higher
MARGIN = 48  # the filter's half-width, in input samples
_KAISER_BETA = 8.0  # 80 dB down in the stop band
_CUTOFF = 0.95  # of the lower Nyquist frequency, so that the stop band begins there


def step_for(semitones: float) -> int:
    return round(BLOCK * 2 ** (semitones / 12))


def _filters(steps: Tensor, inputs: int) -> Tensor:
    """Build filters [clips, inputs, BLOCK]: the weight of each input sample in each output sample of a block."""
    reach, device = MARGIN * BLOCK, steps.device
    distances = torch.arange(reach + 1, device=device) / BLOCK
    window = torch.special.i0(_KAISER_BETA * (1 - (distances / MARGIN).square()).clamp(min=0).sqrt())
    window = (window - window[-1]) / (window[0] - window[-1])
    cutoffs = torch.where(steps == BLOCK, 1.0, (BLOCK / steps).clamp(max=1) - (1 - _CUTOFF))[:, None]
    responses = cutoffs * torch.sinc(cutoffs * distances) * window
    # Output sample q lies at q × step / BLOCK, so in 1 / BLOCK of a sample every distance is a whole number.
    sources = torch.arange(-reach, inputs * BLOCK - reach, BLOCK, device=device)[:, None]
    targets = steps[:, None, None] * torch.arange(BLOCK, device=device)
    return responses.gather(1, (sources - targets).abs_().clamp_(max=reach).flatten(1)).view(len(steps), inputs, BLOCK)


def transposed(audio: Tensor, starts: Tensor, steps: Tensor, samples: int, longest_step: int) -> Tensor:
    """Resample the clips that begin at `starts` in the flat `audio`, to float32 [clips, samples].

    `audio` must have `MARGIN` samples before each start, and `longest_step + 2 × MARGIN` after the last clip's end.
    Beyond a clip's end, the result holds whatever follows it in `audio`.
    """
    inputs = longest_step + 2 * MARGIN
    firsts = starts[:, None] - MARGIN + steps[:, None] * torch.arange(-(-samples // BLOCK), device=audio.device)
    blocks = audio.unfold(0, inputs, 1)[firsts.clamp_(max=len(audio) - inputs)]
    pairs = blocks.float(), _filters(steps, inputs)
    products = torch.stack([plain_linear(x, own.T) for x, own in zip(*pairs)]) if audio.is_cpu else torch.bmm(*pairs)
    return products.flatten(1)[:, :samples]


# What real copies of a song differ in: level, equalisation, bandwidth and lossy coding.
# Loader workers draw the settings of each clip. The training device applies them, with no randomness of its own.

_HOP = 512  # half a block of the filter bank, about as long as an MP3 granule
_BAND_BINS = 16  # that share one quantisation step
_EQ_POINTS, _EQ_LOWEST_HZ = 6, 60.0  # the curve's corners are evenly spaced in log frequency
_LOWEST_CUTOFF_HZ = 4000.0
_SNR_DB = (8.0, 24.0)  # of a band after quantisation
_QUIETEST_POWER = 1e-7  # −70 dB; quieter crops are raised no further than one of this level


def at_level(waveform: Tensor, level_db: float, lengths: Tensor | None = None) -> Tensor:
    """Each clip of [..., samples] scaled to an RMS of `level_db` below full scale. It is zero past its `lengths`."""
    count = waveform.shape[-1] if lengths is None else lengths[:, None]
    power = torch.linalg.vector_norm(waveform, dim=-1, keepdim=True).square() / count
    return waveform * (10 ** (level_db / 20) * power.clamp(min=_QUIETEST_POWER).rsqrt())


def draw_filters(rng: np.random.Generator, clips: int, rate_hz: int, eq_db: float, low_pass_prob: float) -> np.ndarray:
    """The gain of each frequency for each clip, [clips, bins]."""
    frequencies = np.fft.rfftfreq(2 * _HOP, 1 / rate_hz)[:_HOP].clip(min=1)
    corners = np.linspace(math.log(_EQ_LOWEST_HZ), math.log(rate_hz / 2), _EQ_POINTS)
    depths = rng.uniform(-eq_db, eq_db, (clips, _EQ_POINTS)) * rng.random((clips, 1))
    curves_db = np.stack([np.interp(np.log(frequencies), corners, own) for own in depths])
    cutoffs = rng.uniform(min(_LOWEST_CUTOFF_HZ, rate_hz / 4), rate_hz / 2, (clips, 1))
    orders = rng.integers(2, 25, (clips, 1))  # of a Butterworth filter: from a dull speaker to a codec's brick wall
    low_passes = np.where(
        rng.random((clips, 1)) < low_pass_prob, (1 + (frequencies / cutoffs) ** (2 * orders)) ** -0.5, 1
    )
    return (10 ** (curves_db / 20) * low_passes).astype(np.float32)


def draw_coding(rng: np.random.Generator, clips: int, prob: float) -> np.ndarray:
    """Each clip's quantisation step as a share of its bands' RMS, [clips]. 0 leaves the clip as it is."""
    steps = math.sqrt(12) * 10 ** (-rng.uniform(*_SNR_DB, clips) / 20)
    return np.where(rng.random(clips) < prob, steps, 0).astype(np.float32)


def filtered(waveform: Tensor, gains: Tensor, steps: Tensor | None = None) -> Tensor:
    """`waveform` [clips, samples] through a filter bank with `gains` [clips, bins].

    With `steps`, the coefficients are also rounded as a transform codec rounds them: the noise follows the signal's
    spectrum, and weak partials beside strong ones vanish.
    """
    samples = waveform.shape[1]
    window = torch.hann_window(2 * _HOP, device=waveform.device).sqrt()
    blocks = F.pad(waveform, (_HOP, _HOP + -samples % _HOP)).unfold(1, 2 * _HOP, _HOP)
    parts = torch.view_as_real(torch.fft.rfft(blocks * window))[:, :, :_HOP] * gains[:, None, :, None]
    if steps is not None:
        bands = parts.reshape(*parts.shape[:2], -1, 2 * _BAND_BINS)
        rms = torch.linalg.vector_norm(bands, dim=-1, keepdim=True) / math.sqrt(2 * _BAND_BINS)
        size = (rms * steps.clamp(min=1e-5)[:, None, None, None]).clamp(min=1e-20)
        parts = (bands / size).round_().mul_(size).view_as(parts)
    halves = (torch.fft.irfft(torch.view_as_complex(parts), 2 * _HOP) * window).unflatten(2, (2, _HOP))
    return (halves[:, :-1, 1] + halves[:, 1:, 0]).flatten(1)[:, :samples]

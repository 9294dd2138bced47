"""The random choices of one batch. Loader workers draw them, so the step itself needs no NumPy and no host sync."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mert_plugin.config.options import ModelOptions
from mert_plugin.dsp.masking import span_mask
from mert_plugin.dsp.mixup import draw_excerpts


class Draws(NamedTuple):
    masked: Tensor  # indices into the flattened [batch × frames]
    unmasked: Tensor
    excerpts: Tensor  # see `draw_excerpts`

    @classmethod
    def of_mask(cls, mask: np.ndarray, excerpts: np.ndarray | None = None) -> "Draws":
        if excerpts is None:
            excerpts = np.zeros((0, 3, len(mask)), np.int64)
        return cls(*map(torch.from_numpy, (np.flatnonzero(mask), np.flatnonzero(~mask), excerpts)))


@dataclass(frozen=True)
class Drawer:
    """The part of a model's options that the draws follow."""

    hop_samples: int
    window_samples: int
    labels_per_frame: float
    mask_prob: float
    mask_length: int
    mixture_prob: float
    excerpt_counts: tuple[int, int]
    excerpt_lengths: tuple[int, int]

    @classmethod
    def of(cls, options: ModelOptions, rate_hz: int) -> "Drawer":
        return cls(
            options.hop_samples,
            options.window_samples,
            options.label_rate * options.hop_samples / rate_hz,
            options.mask_prob,
            options.mask_length,
            options.mixture_prob,
            options.mixup_range("inbatch_noise_augment_number_range"),
            options.mixup_range("inbatch_noise_augment_len_range"),
        )

    def frames(self, samples: int, labels: int | None = None) -> int:
        """The encoder's frames for a crop, less those that its `labels` do not reach."""
        frames = (samples - self.window_samples) // self.hop_samples + 1
        return frames if labels is None else min(frames, int(labels / self.labels_per_frame))

    def draw(self, rng: np.random.Generator, clips: int, samples: int, labels: int | None) -> Draws:
        mask = span_mask(rng, clips, self.frames(samples, labels), self.mask_prob, self.mask_length)
        excerpts = draw_excerpts(rng, clips, samples, self.mixture_prob, self.excerpt_counts, self.excerpt_lengths)
        return Draws.of_mask(mask, excerpts)

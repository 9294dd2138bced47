"""Input corruption for training: masks and mixup. Loader workers draw them, so the step needs no NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mert_plugin.config.options.model import ModelOptions
from mert_plugin.config.options.steps import Steps
from mert_plugin.dsp.framing import Framing
from mert_plugin.dsp.masking import block_mask, most_masked, span_mask
from mert_plugin.dsp.mixup import draw_excerpts


@dataclass(frozen=True)
class Corruption:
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

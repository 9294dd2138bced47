"""Cut audio of any length into overlapping windows whose frames join without a gap."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mert_plugin.audio.decode import DecodeError, windows


class Window(NamedTuple):
    samples: np.ndarray
    kept: slice  # the frames that no other window is closer to


@dataclass(frozen=True)
class Windowing:
    """`frames` and `margin` count a model's frames, or samples if the model gives one vector for a clip."""

    sample_rate_hz: int
    hop_samples: int
    reach_samples: int  # the samples that one frame needs
    gives_frames: bool
    frames: int
    margin: int  # half of the overlap

    @property
    def size_samples(self) -> int:
        return (self.frames - 1) * self.hop_samples + self.reach_samples if self.gives_frames else self.frames

    def cut(self, blocks: Iterator[np.ndarray]) -> Iterator[Window]:
        return self._of_frames(blocks) if self.gives_frames else self._of_clips(blocks)

    def _of_frames(self, blocks: Iterator[np.ndarray]) -> Iterator[Window]:
        step = (self.frames - 2 * self.margin) * self.hop_samples
        for index, (samples, is_last) in enumerate(windows(blocks, self.size_samples, step)):
            if len(samples) < self.reach_samples:
                if index:
                    return
                raise DecodeError(f"too short: one frame needs {self.reach_samples} samples")
            yield Window(samples, slice(self.margin if index else 0, None if is_last else self.frames - self.margin))

    def _of_clips(self, blocks: Iterator[np.ndarray]) -> Iterator[Window]:
        """The last window starts early enough to be as long as the others."""
        step, before = self.frames - 2 * self.margin, np.zeros(0, np.float32)
        for samples, _ in windows(blocks, self.frames, step):
            yield Window(np.concatenate([before, samples])[-self.frames :], slice(None))
            before = samples[:step].copy()

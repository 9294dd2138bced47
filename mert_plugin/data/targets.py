"""What a fine-tuning learns, the files that hold it, and the labels that a crop gets from beats or segments."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mert_plugin.dsp.framing import Framing

TARGET_FILE = "target.json"
TIMED_KINDS = ("beats", "segments")
UNLABELLED, NO_BEAT, BEAT = range(3)  # a segment's label is 1 more than the index of its output
LEAST_BEAT_RATE_HZ = 50
_QUIET_ENDS_SECONDS = 5  # further than this from all annotated beats, the annotator may just have stopped

TimedLabels = dict[str, Any]  # `beats` and `downbeats`, which may be None; or `spans` and `labels`, with -1 for none


@dataclass(frozen=True)
class Target:
    name: str
    kind: str  # `class`, `tags`, `regression`, `key`, `beats` or `segments`
    outputs: list[str]  # classes, tags, columns, keys, `beat` and perhaps `downbeat`, or the labels of segments
    means: list[float]  # numbers are learnt with zero mean and unit variance
    deviations: list[float]
    semitone_up: list[int] | None = None  # for keys and chords, the output that each becomes; -1 if it is not known
    segment_seconds: float = 0.0  # the median length of a segment
    meters: list[int] | None = None  # the beats in a bar that the training annotations have


def values_file(data: Path, split: str) -> Path:
    """The file with the target values [rows, outputs] of a split, in the order of its manifest."""
    return data / f"{split}.values.npy"


def timed_labels_file(data: Path, split: str) -> Path:
    """The file with the beats or the segments of each row of a split, in the order of its manifest."""
    return data / f"{split}.labels.json"


@dataclass(frozen=True)
class Grid:
    """The steps at which a head answers: one or more for each of the encoder's frames."""

    framing: Framing
    steps_per_frame: int

    @classmethod
    def of(cls, framing: Framing, kind: str) -> "Grid":
        return cls(framing, math.ceil(LEAST_BEAT_RATE_HZ / framing.rate_hz) if kind == "beats" else 1)

    @property
    def rate_hz(self) -> float:
        return self.framing.rate_hz * self.steps_per_frame

    @property
    def first_seconds(self) -> float:
        return self.framing.first_middle / self.framing.sample_rate_hz - (self.steps_per_frame - 1) / 2 / self.rate_hz

    def seconds(self, places: np.ndarray) -> np.ndarray:
        return self.first_seconds + places / self.rate_hz

    def times(self, samples: int) -> np.ndarray:
        """Return the time of each step of so many samples."""
        return self.seconds(np.arange(self.framing.frames(samples) * self.steps_per_frame))


def beat_labels(row: TimedLabels, outputs: int, times: np.ndarray, step_seconds: float) -> np.ndarray:
    """Label the steps that lie at `times` in their clip, as [outputs, steps]. The second output is the downbeat."""
    labels = np.full((outputs, len(times)), UNLABELLED, np.int16)
    is_annotated = (times > row["beats"][0] - _QUIET_ENDS_SECONDS) & (times < row["beats"][-1] + _QUIET_ENDS_SECONDS)
    for own, events in zip(labels, (row["beats"], row["downbeats"])):
        if events is not None:
            places = np.rint((np.array(events) - times[0]) / step_seconds).astype(int)
            own[is_annotated] = NO_BEAT
            own[places[(places >= 0) & (places < len(times))]] = BEAT
    return labels


def segment_labels(row: TimedLabels, times: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Label the steps that lie at `times` in their clip. `moved` has the output that each becomes in this crop."""
    starts, ends = np.array(row["spans"]).T
    places = (np.searchsorted(starts, times, "right") - 1).clip(0)
    outputs = np.array(row["labels"])[places]
    is_labelled = (times >= starts[places]) & (times < ends[places]) & (outputs >= 0)
    return np.where(is_labelled, moved[outputs] + 1, UNLABELLED).astype(np.int16)

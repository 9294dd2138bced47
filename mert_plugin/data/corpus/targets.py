"""What a fine-tuning learns, and the files that hold it beside the manifests."""

from dataclasses import dataclass
from pathlib import Path

TARGET_FILE = "target.json"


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

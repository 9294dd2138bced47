"""What a kind of task is. Each reads its cells, defines a probe's targets, and scores the probe's outputs.

A probe is fitted to samples: one for each row or, where a kind has a `rate_hz`, one for each frame.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from mert_plugin.tables.annotations import Annotation
from mert_plugin.tables.sheet import Cell


@dataclass(frozen=True)
class Labels:
    columns: Mapping[str, Sequence[Cell]]
    where: str  # for errors
    annotations: Sequence[Annotation]  # for beats and segments: what the cells hold or name


@dataclass(frozen=True)
class Metrics:
    """The score and the predictions of a probe on some rows."""

    score: Callable[[np.ndarray], float]  # takes a weight for each row
    predictions: list[str]
    extras: dict[str, float] = field(default_factory=dict)


def mean_of(values: Sequence[float], sizes: Sequence[float] | None = None) -> Callable[[np.ndarray], float]:
    scores, scale = np.array(values, float), 1.0 if sizes is None else np.array(sizes)
    return lambda counts: float(np.average(scores, weights=counts * scale))


class Kind(ABC):
    name: ClassVar[str]
    metric: ClassVar[str]
    loss: ClassVar[str] = "choice"  # for the MLP: `choice`, `flags` or `numbers`
    rate_hz: ClassVar[int] = 0
    context: ClassVar[int] = 0  # neighbouring frames on each side that a probe also gets
    resamples: ClassVar[int] = 1000

    texts: list[str]  # each row's label, as text
    strata: list[str] | None = None  # labels to spread evenly over the folds
    outputs: list[str]

    @abstractmethod
    def __init__(self, labels: Labels) -> None: ...

    @property
    def truth(self) -> object:
        """Return everything about the labels that a cached result depends on."""
        return self.outputs, self.texts

    @abstractmethod
    def targets(self, row: int, samples: int) -> np.ndarray:
        """Return a row's targets as [samples, outputs]. Samples with NaN have no label."""

    def transpositions(self, row: int) -> dict[int, np.ndarray]:
        """Return the targets of the transposed copies of a row that a probe is also fitted to, by their semitones."""
        return {}

    def selection_score(self, targets: np.ndarray, outputs: np.ndarray) -> float:
        """Score held-out samples, to choose the layer and the penalty. Higher is better."""
        return float(np.mean(targets.argmax(axis=1) == outputs.argmax(axis=1)))

    @abstractmethod
    def measure(self, rows: Sequence[int], outputs: Sequence[np.ndarray]) -> Metrics:
        """Score a probe, given its outputs for each row as [samples, outputs]."""

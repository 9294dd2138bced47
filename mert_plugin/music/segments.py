"""From a score for each label at each step to segments, smoothed over time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    label: str


def smoothed(probabilities: np.ndarray, segment_steps: float) -> np.ndarray:
    """Return the label of each step on the best path through `probabilities` [steps, labels], by Viterbi's algorithm.

    `segment_steps` is the usual length of a segment. A model's errors last for many steps, so they are not independent
    evidence: a change of label costs as much as a fifth of a usual segment at odds of 1 to e.
    """
    scores, cost = np.log(probabilities.clip(1e-4)), segment_steps / 5
    stays, leaders, totals = np.empty(scores.shape, bool), np.empty(len(scores), int), np.zeros(scores.shape[1])
    for step, own in enumerate(scores):
        leaders[step] = totals.argmax()
        changing = totals[leaders[step]] - cost
        stays[step], totals = totals >= changing, np.maximum(totals, changing) + own
    path, label = np.empty(len(scores), int), totals.argmax()
    for step in reversed(range(len(scores))):
        path[step] = label
        label = label if stays[step, label] else leaders[step]
    return path


def as_segments(path: np.ndarray, names: Sequence[str], times: np.ndarray, seconds: float) -> list[Segment]:
    """Join the steps of `path`, whose middles are at `times`, into segments that cover a track of `seconds`."""
    changes = np.flatnonzero(np.diff(path)) + 1
    edges = [0.0, *((times[changes - 1] + times[changes]) / 2).tolist(), seconds]
    return [Segment(start, end, names[path[step]]) for start, end, step in zip(edges, edges[1:], [0, *changes])]

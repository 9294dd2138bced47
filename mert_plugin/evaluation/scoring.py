"""Fit probes to one source's features and score them on one task. The scored rows influence no choice."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mert_plugin.errors import UserError
from mert_plugin.evaluation import probes
from mert_plugin.evaluation.folds import Fold, Folds
from mert_plugin.evaluation.kinds import Classes, Metrics
from mert_plugin.evaluation.table import Table
from mert_plugin.tables.faults import each

SCORING_VERSION = 2  # raise it when features are probed or scored differently
MOST_FITTED = 100_000  # samples; a larger training set is thinned at random

Interval = tuple[float, float] | tuple[None, None]


@dataclass(frozen=True)
class Result:
    score: float
    extras: dict[str, float]
    layers: list[float]  # the score of each layer
    layer: int  # the layer that most folds chose
    predictions: list[str]  # for the scored rows
    resampled: list[float]  # the score on each of the task's bootstrap resamples
    robustness: dict[str, dict[str, Any]] = field(default_factory=dict)  # the figures under each change

    @property
    def interval(self) -> Interval:
        return interval(self.resampled, self.score)


def interval(resampled: Sequence[float] | np.ndarray, value: float) -> Interval:
    """Return the 95% bootstrap interval, widened if need be to contain `value`. Without resamples it has no ends."""
    if not len(resampled):
        return None, None
    low, high = np.nanquantile([*resampled, value], [0.025, 0.975])
    return min(float(low), value), max(float(high), value)


def transposed_copies(table: Table) -> list[tuple[int, int]]:
    """List the row and the semitones of each transposed copy that a probe may be fitted to."""
    rows = (row for row, part in enumerate(table.parts) if part != "test")
    return [(row, semitones) for row in rows for semitones in table.kind.transpositions(row)]


class Scorer:
    """Its features are those of a list of clips: the table's rows, the scored rows under each change, and then the
    `transposed_copies`. A copy is used for fitting and selection wherever its row is, and is never scored.
    """

    def __init__(
        self, table: Table, folds: Folds, samples: Sequence[int], tick: Callable[[], None], changes: Sequence[str] = ()
    ) -> None:
        """`samples` says how many samples each clip has. `tick` is called often, and may raise."""
        self._kind, self._folds, self._probe, self._tick = table.kind, folds, probes.BY_NAME[table.task.probe], tick
        self._path, self._ends, rows = table.task.table, np.cumsum([0, *samples]), len(table.audio)
        copies, first_copy = transposed_copies(table), rows + len(changes) * len(folds.scored)
        own = each(lambda row: table.kind.targets(row, samples[row]), range(rows))
        unlabelled = np.full((sum(samples[rows:first_copy]), own[0].shape[1]), np.nan, own[0].dtype)
        moved = [table.kind.transpositions(row)[semitones] for row, semitones in copies]
        self._targets = np.concatenate([*own, unlabelled, *moved])
        self._first_copy, self._copied_rows = first_copy, np.array([row for row, _ in copies], int)
        self._is_labelled = ~np.isnan(self._targets[:, 0])
        self._changed_clips = dict(zip(changes, np.arange(rows, first_copy).reshape(-1, len(folds.scored))))

    def _samples(self, clips: np.ndarray) -> np.ndarray:
        return np.concatenate([np.arange(self._ends[clip], self._ends[clip + 1]) for clip in clips])

    def _labelled_samples(self, rows: np.ndarray) -> np.ndarray:
        """Return the samples of some rows that a probe can be fitted or selected on."""
        copies = self._first_copy + np.flatnonzero(np.isin(self._copied_rows, rows))
        samples = self._samples(np.concatenate([rows, copies]))
        samples = samples[self._is_labelled[samples]]
        if len(samples) > MOST_FITTED:
            return np.sort(np.random.default_rng(0).choice(samples, MOST_FITTED, replace=False))
        return samples

    def _inputs(self, layer: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Return each sample's features, with those of its neighbours in the clip if the kind uses context."""
        clips, reach = np.searchsorted(self._ends, samples, side="right"), self._kind.context
        first, last = self._ends[clips - 1], self._ends[clips] - 1
        near = (np.clip(samples + shift, first, last) for shift in range(-reach, reach + 1))
        return np.concatenate([layer[places] for places in near], axis=1, dtype=np.float32)

    def _outputs(self, layer: np.ndarray, rows: np.ndarray, others: np.ndarray) -> Iterator[np.ndarray]:
        """Fit a probe to `rows`, and yield its outputs for the samples `others` under each penalty."""
        self._tick()
        fit = self._labelled_samples(rows)
        return self._probe(self._inputs(layer, fit), self._targets[fit], self._inputs(layer, others), self._kind.loss)

    def _selection_scores(self, layer: np.ndarray, inner: list[Fold]) -> np.ndarray:
        """Cross-validate each penalty on the inner folds."""
        held_out = [self._labelled_samples(rows) for _, rows in inner]
        outputs = zip(*(self._outputs(layer, fit, samples) for (fit, _), samples in zip(inner, held_out)))
        targets = self._targets[np.concatenate(held_out)]
        return np.nan_to_num([self._kind.selection_score(targets, np.concatenate(parts)) for parts in outputs])

    def _predict(self, layer: np.ndarray, fold: Fold, penalty: int) -> dict[int, np.ndarray]:
        """Fit a probe to a fold's clean training rows. Return its outputs for the test rows, clean and changed."""
        fit, rows = fold
        positions = np.searchsorted(self._folds.scored, rows)
        clips = np.concatenate([rows, *(changed[positions] for changed in self._changed_clips.values())])
        outputs = next(itertools.islice(self._outputs(layer, fit, self._samples(clips)), penalty, None))
        return dict(zip(clips.tolist(), np.split(outputs, np.cumsum(np.diff(self._ends)[clips])[:-1])))

    def _measure(self, outputs: Mapping[int, np.ndarray], clips: np.ndarray) -> Metrics:
        return self._kind.measure(self._folds.scored.tolist(), [outputs[clip] for clip in clips])

    def result(self, layers: Iterable[np.ndarray], resamples: Sequence[np.ndarray]) -> Result:
        """Choose a layer and a penalty for each fold, and score them. Each of `layers` is [samples, width]."""
        folds, ones, scores = self._folds, np.ones(len(self._folds.scored)), []
        best: list[tuple[float, int, dict[int, np.ndarray]]] = [(-np.inf, 0, {})] * len(folds.outer)
        for number, layer in enumerate(layers):
            outputs: dict[int, np.ndarray] = {}
            for place, (fold, inner) in enumerate(zip(folds.outer, folds.inner)):
                by_penalty = self._selection_scores(layer, inner)
                own = self._predict(layer, fold, int(by_penalty.argmax()))
                if by_penalty.max() > best[place][0]:
                    best[place] = by_penalty.max(), number, own
                outputs |= own
            scores.append(self._measure(outputs, folds.scored).score(ones))
        outputs = {clip: values for _, _, own in best for clip, values in own.items()}
        clean = self._measure(outputs, folds.scored)
        if not np.isfinite(score := clean.score(ones)):
            raise UserError(f"The scored rows of {self._path} all have the same target. Add rows that differ.")
        chosen = Counter(number for _, number, _ in best).most_common(1)[0][0]
        result = Result(score, clean.extras, scores, chosen, clean.predictions, list(map(clean.score, resamples)))
        for change, clips in self._changed_clips.items():
            result.robustness[change] = self._against_clean(self._measure(outputs, clips), result, resamples)
        return result

    def _against_clean(self, changed: Metrics, clean: Result, resamples: Sequence[np.ndarray]) -> dict[str, Any]:
        score = changed.score(np.ones(len(self._folds.scored)))
        differences = np.subtract(list(map(changed.score, resamples)), clean.resampled)
        low, high = interval(differences, difference := score - clean.score)
        figures = {"score": score, "difference": difference, "difference_low": low, "difference_high": high}
        if isinstance(self._kind, Classes):
            figures["changed_answers"] = float(np.mean(np.not_equal(changed.predictions, clean.predictions)))
        return figures

"""Fit probes to one source's features and score them on one task. The scored rows influence no choice."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mert_plugin.errors import UserError
from mert_plugin.evaluation import probes
from mert_plugin.evaluation.folds import Fold, Folds
from mert_plugin.evaluation.kinds import Classes, Metrics
from mert_plugin.evaluation.table import Table
from mert_plugin.tables.faults import each

SCORING_VERSION = 3  # raise it when features are probed or scored differently
MOST_FITTED = 100_000  # samples; a larger training set is thinned at random

_AVERAGED = ("score", "extras", "layers", "resampled", "robustness")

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
    penalty: int = 0  # the one that most folds chose for that layer
    seeds: dict[str, float] = field(default_factory=dict)  # of a mean over runs: the score of each

    @property
    def interval(self) -> Interval:
        return interval(self.resampled, self.score)


def interval(resampled: Sequence[float] | np.ndarray, value: float) -> Interval:
    """Return the 95% bootstrap interval, widened if need be to contain `value`. Without resamples it has no ends."""
    if not len(resampled):
        return None, None
    low, high = np.nanquantile([*resampled, value], [0.025, 0.975])
    return min(float(low), value), max(float(high), value)


def mean_over_seeds(results: Mapping[str, Result]) -> Result:
    """Average the results of runs, by their names. The predictions are those of the first."""
    first, *others = each_run = list(results.values())
    if not others:
        return first

    def mean(values: Iterable[Any]) -> Any:
        if isinstance((values := list(values))[0], dict):
            return {key: mean(value[key] for value in values) for key in values[0]}
        return None if values[0] is None else np.mean(values, axis=0).tolist()

    means = {name: mean(getattr(run, name) for run in each_run) for name in _AVERAGED}
    layer, seeds = statistics.mode(run.layer for run in each_run), {name: run.score for name, run in results.items()}
    return replace(first, **means, layer=layer, seeds=seeds)


def transposed_copies(table: Table) -> list[tuple[int, int]]:
    """List the row and the semitones of each transposed copy that a probe may be fitted to."""
    rows = (row for row, part in enumerate(table.parts) if part != "test")
    return [(row, semitones) for row in rows for semitones in table.kind.transpositions(row)]


class _Division(NamedTuple):
    samples: list[np.ndarray]  # of each part
    fitted: int  # how many parts, from the first, a probe is fitted to
    held_out: list[int]  # the part that each inner fold scores; it is fitted to the others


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

    def _part(self, layer: np.ndarray, samples: np.ndarray) -> probes.Part:
        """Give each sample its features, with those of its neighbours in the clip if the kind uses context."""
        clips, reach = np.searchsorted(self._ends, samples, side="right"), self._kind.context
        first, last = self._ends[clips - 1, None], self._ends[clips, None] - 1
        near = np.clip(samples[:, None] + np.arange(-reach, reach + 1), first, last)
        inputs = layer.take(near, axis=0).reshape(len(samples), -1).astype(np.float32, copy=False)
        return probes.Part(inputs, self._targets[samples])

    def _divided(self, fit: np.ndarray, inner: list[Fold]) -> _Division:
        """Divide the samples of the rows `fit` so that each inner fold is fitted to some of the parts."""
        samples = self._labelled_samples(fit)
        if len(inner) == 1 and np.array_equal(inner[0][0], fit):  # the table has its own validation rows
            return _Division([samples, self._labelled_samples(inner[0][1])], 1, [1])
        rows = np.concatenate([np.arange(self._first_copy), self._copied_rows])
        rows = rows[np.searchsorted(self._ends, samples, side="right") - 1]
        held_out = [own for _, scored in inner if len(own := samples[np.isin(rows, scored)])]
        rest = [own] if len(own := np.setdiff1d(samples, np.concatenate(held_out))) else []
        return _Division([*held_out, *rest], len(held_out) + len(rest), list(range(len(held_out))))

    def _held_out(self, parts: list[probes.Part], division: _Division) -> tuple[np.ndarray, list[np.ndarray]]:
        """Cross-validate on the inner folds. Return their targets, and the outputs under each penalty."""
        outputs = []
        for held in division.held_out:
            self._tick()
            others = [part for place, part in enumerate(parts[: division.fitted]) if place != held]
            outputs.append(probes.outputs(self._probe(others or parts, self._kind.loss), parts[held]))
        targets = np.concatenate([parts[held].targets for held in division.held_out])
        return targets, [np.concatenate(each) for each in zip(*outputs)]

    def _predict(self, layer: np.ndarray, network: probes.Network, rows: np.ndarray) -> dict[int, np.ndarray]:
        """Return a probe's outputs for a fold's test rows, clean and changed."""
        positions = np.searchsorted(self._folds.scored, rows)
        clips = np.concatenate([rows, *(changed[positions] for changed in self._changed_clips.values())])
        (outputs,) = probes.outputs([network], self._part(layer, self._samples(clips)))
        return dict(zip(clips.tolist(), np.split(outputs, np.cumsum(np.diff(self._ends)[clips])[:-1])))

    def final(self, layer: np.ndarray, penalty: int) -> tuple[probes.Network, np.ndarray, np.ndarray]:
        """Fit the probe to be kept: to the table's training rows, or to all rows if it was cross-validated.

        Also return the targets and the outputs of held-out samples, from which its confidence can be judged.
        """
        outer = self._folds.outer
        fit, inner = (outer[0][0], self._folds.inner[0]) if len(outer) == 1 else (self._folds.scored, outer)
        division = self._divided(fit, inner)
        targets, outputs = self._held_out(parts := [self._part(layer, own) for own in division.samples], division)
        return self._probe(parts[: division.fitted], self._kind.loss, penalty)[0], targets, outputs[penalty]

    def _measure(self, outputs: Mapping[int, np.ndarray], clips: np.ndarray) -> Metrics:
        return self._kind.measure(self._folds.scored.tolist(), [outputs[clip] for clip in clips])

    def result(self, layers: Iterable[np.ndarray], resamples: Sequence[np.ndarray]) -> Result:
        """Choose a layer and a penalty for each fold, and score them. Each of `layers` is [samples, width]."""
        folds, ones, scores = self._folds, np.ones(len(self._folds.scored)), []
        best: list[tuple[float, int, int, dict[int, np.ndarray]]] = [(-np.inf, 0, 0, {})] * len(folds.outer)
        divisions = [self._divided(fit, inner) for (fit, _), inner in zip(folds.outer, folds.inner)]
        for number, layer in enumerate(layers):
            outputs: dict[int, np.ndarray] = {}
            for place, ((_, rows), division) in enumerate(zip(folds.outer, divisions)):
                targets, held_out = self._held_out(parts := [self._part(layer, s) for s in division.samples], division)
                by_penalty = np.nan_to_num([self._kind.selection_score(targets, each) for each in held_out])
                (network,) = self._probe(parts[: division.fitted], self._kind.loss, penalty := int(by_penalty.argmax()))
                outputs |= (own := self._predict(layer, network, rows))
                if by_penalty.max() > best[place][0]:
                    best[place] = by_penalty.max(), number, penalty, own
            scores.append(self._measure(outputs, folds.scored).score(ones))
        outputs = {clip: values for *_, own in best for clip, values in own.items()}
        clean = self._measure(outputs, folds.scored)
        if not np.isfinite(score := clean.score(ones)):
            raise UserError(f"The scored rows of {self._path} all have the same target. Add rows that differ.")
        chosen = statistics.mode(number for _, number, _, _ in best)
        penalty = statistics.mode(penalty for _, number, penalty, _ in best if number == chosen)
        resampled = list(map(clean.score, resamples))
        result = Result(score, clean.extras, scores, chosen, clean.predictions, resampled, penalty=penalty)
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

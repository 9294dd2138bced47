"""The kinds of task: classes, tags, numbers, keys, beats and segments.

Each reads its cells, defines a probe's targets, and scores the probe's outputs. A probe is fitted to samples: one for
each row or, where a kind has a `rate_hz`, one for each frame.
"""

import itertools
import logging
import math
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import mir_eval
import numpy as np
from scipy import stats
from sklearn import metrics

from mert_plugin.core.errors import UserError, listed
from mert_plugin.dsp.chords import UNKNOWN, are_chords, chord_names, is_chord
from mert_plugin.dsp.music import KEYS, Segment, as_segments, track_beats, transposed_key
from mert_plugin.evaluation.annotations import Annotation
from mert_plugin.evaluation.columns import (
    are_flags,
    is_number,
    parse_flags,
    parse_keys,
    parse_names,
    parse_numbers,
    sure_list,
)
from mert_plugin.evaluation.sheets import Cell, each, tidy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelColumns:
    columns: Mapping[str, Sequence[Cell]]
    where: str  # for errors
    annotations: Sequence[Annotation]  # for beats and segments: what the cells hold or name


@dataclass(frozen=True)
class Metrics:
    """The score and the predictions of a probe on some rows."""

    score: Callable[[np.ndarray], float]  # takes a weight for each row
    predictions: list[str]
    extras: dict[str, float] = field(default_factory=dict)


def _mean_of(values: Sequence[float], sizes: Sequence[float] | None = None) -> Callable[[np.ndarray], float]:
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
    def __init__(self, labels: LabelColumns) -> None: ...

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


# The kinds of task that have one label for a whole clip.

TRANSPOSED_CLIPS = 1200  # a key probe gets about this many transposed copies, so a large table takes little longer
_SEMITONES = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6)


def implied_kind(column: Sequence[Cell]) -> tuple[str, Cell]:
    """Infer the kind of task from a column. Also return a cell that shows it."""
    if joined := sure_list(column):
        return "tags", joined
    if all(is_number(cell.text) for cell in column):
        distinct = {tidy(cell.text) for cell in column}
        fractions = [cell for cell in column if not tidy(cell.text).lstrip("-").isdecimal()]
        if len(distinct) > (min(20, len(column) // 2) if fractions else max(10, len(column) // 2)):
            return "regression", (fractions or column)[0]
    return "class", column[0]


class Classes(Kind):
    name, metric = "class", "accuracy"

    def __init__(self, labels: LabelColumns) -> None:
        (column,) = labels.columns.values()
        kind, cell = implied_kind(column)
        if kind != "class":
            raise cell.error(f"values like {cell.text[:40]!r} are not classes. Set the kind to {kind}, or rename them.")
        self.strata = self.texts = parse_names([cell.text for cell in column], labels.where)
        self.outputs = sorted(set(self.texts))
        self._index = {name: index for index, name in enumerate(self.outputs)}
        if len(self.outputs) < 2:
            raise UserError(f"{labels.where} has fewer than two classes. Choose another target.")
        if max(Counter(self.texts).values()) < 2:
            raise UserError(
                f"{labels.where} has a different class in every row, so none can be learnt. Choose another target."
            )

    def targets(self, row: int, samples: int) -> np.ndarray:
        return self._one_hot(self.texts[row])

    def _one_hot(self, name: str) -> np.ndarray:
        return np.eye(1, len(self.outputs), self._index[name], np.float32)

    def _true_and_predicted(self, rows: Sequence[int], outputs: Sequence[np.ndarray]) -> tuple[list[str], list[str]]:
        return [self.texts[row] for row in rows], [self.outputs[n] for n in np.concatenate(outputs).argmax(axis=1)]

    def measure(self, rows: Sequence[int], outputs: Sequence[np.ndarray]) -> Metrics:
        true, predicted = self._true_and_predicted(rows, outputs)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about many classes among few rows
            f1 = float(metrics.f1_score(true, predicted, average="macro", zero_division=0))
        return Metrics(_mean_of(list(map(str.__eq__, true, predicted))), predicted, {"macro_f1": f1})


class Keys(Classes):
    name, metric = "key", "MIREX score"

    def __init__(self, labels: LabelColumns) -> None:
        (column,) = labels.columns.values()
        self.texts = parse_keys(column)
        self.strata = [key.split()[1] for key in self.texts]  # the modes, since transposition supplies every tonic
        self.outputs, self._index = KEYS, {name: index for index, name in enumerate(KEYS)}
        if len(set(self.texts)) < 2:
            raise UserError(f"{labels.where} has fewer than two keys. Choose another target.")

    def transpositions(self, row: int) -> dict[int, np.ndarray]:
        count = min(len(_SEMITONES), math.ceil(TRANSPOSED_CLIPS / len(self.texts)))
        shifts = (_SEMITONES[n % len(_SEMITONES)] for n in range(row * count, (row + 1) * count))
        return {shift: self._one_hot(transposed_key(self.texts[row], shift)) for shift in shifts}

    def measure(self, rows: Sequence[int], outputs: Sequence[np.ndarray]) -> Metrics:
        true, predicted = self._true_and_predicted(rows, outputs)
        scores = list(map(mir_eval.key.weighted_score, true, predicted))
        return Metrics(_mean_of(scores), predicted, {"accuracy": float(np.mean(np.array(scores) == 1))})


class Tags(Kind):
    name, metric, loss, resamples = "tags", "ROC-AUC", "flags", 200

    def __init__(self, labels: LabelColumns) -> None:
        first, *others = labels.columns.values()
        if others or are_flags(first):
            self.outputs = list(labels.columns)
            self._flags = np.stack(each(parse_flags, labels.columns.values()), axis=1)
        else:
            pairs = [(row, tag) for row, cell in enumerate(first) for tag in cell.text.split(";") if tag.strip()]
            names, places = np.unique(parse_names([tag for _, tag in pairs], labels.where), return_inverse=True)
            self.outputs, self._flags = names.tolist(), np.zeros((len(first), len(names)), int)
            self._flags[[row for row, _ in pairs], places] = 1
        self.texts = [";".join(itertools.compress(self.outputs, row)) for row in self._flags]
        if not self._flags.std(axis=0).any():
            raise UserError(f"{labels.where} has the same tags in every row. Choose another target.")

    def targets(self, row: int, samples: int) -> np.ndarray:
        return self._flags[row : row + 1].astype(np.float32)

    def selection_score(self, targets: np.ndarray, outputs: np.ndarray) -> float:
        return _mean_roc_auc(targets, outputs)(np.ones(len(targets)))

    def measure(self, rows: Sequence[int], outputs: Sequence[np.ndarray]) -> Metrics:
        true, joined = self._flags[rows], np.concatenate(outputs)
        varied = np.flatnonzero(true.std(axis=0))
        precisions = [metrics.average_precision_score(true[:, tag], joined[:, tag]) for tag in varied]
        texts = [";".join(f"{tag}:{value:.4g}" for tag, value in zip(self.outputs, row)) for row in joined.tolist()]
        extras = {"average_precision": float(np.mean(precisions)) if precisions else np.nan}
        return Metrics(_mean_roc_auc(true, joined), texts, extras)


def _mean_roc_auc(true: np.ndarray, outputs: np.ndarray) -> Callable[[np.ndarray], float]:
    """Return a function from row weights to the mean ROC-AUC over the tags that have positive and negative rows.

    The outputs are ranked once. scikit-learn's function would check and sort them again for each tag and resample.
    """
    (rows, tags), is_positive = true.shape, true.T > 0
    bins = (stats.rankdata(outputs.T, "dense", axis=1).astype(int) - 1 + rows * np.arange(tags)[:, None]).ravel()

    def score(counts: np.ndarray) -> float:
        positive, negative = (
            np.bincount(bins, (side * counts).ravel(), tags * rows).reshape(tags, rows)
            for side in (is_positive, ~is_positive)
        )
        wins = (positive * (negative.cumsum(axis=1) - negative / 2)).sum(axis=1)
        pairs = positive.sum(axis=1) * negative.sum(axis=1)
        return float(np.mean(wins[pairs > 0] / pairs[pairs > 0])) if pairs.any() else np.nan

    return score


class Numbers(Kind):
    name, metric, loss = "regression", "R²", "numbers"

    def __init__(self, labels: LabelColumns) -> None:
        self.outputs = list(labels.columns)
        self._values = np.stack(each(parse_numbers, labels.columns.values()), axis=1)
        self.texts = [" ".join(f"{value:.10g}" for value in row) for row in self._values]
        if not np.ptp(self._values, axis=0).all():
            raise UserError(f"{labels.where} has the same number in every row. Choose another target.")

    def targets(self, row: int, samples: int) -> np.ndarray:
        return self._values[row : row + 1]

    def selection_score(self, targets: np.ndarray, outputs: np.ndarray) -> float:
        return -float(np.mean(np.square(targets - outputs).mean(axis=0) / self._values.var(axis=0)))

    def measure(self, rows: Sequence[int], outputs: Sequence[np.ndarray]) -> Metrics:
        true, joined = self._values[rows], np.concatenate(outputs)
        scores = metrics.r2_score(true, joined, multioutput="raw_values").tolist() if len(self.outputs) > 1 else []
        return Metrics(
            lambda counts: float(metrics.r2_score(true, joined, sample_weight=counts)),
            [" ".join(f"{value:.7g}" for value in row) for row in joined],
            {f"r2_{name}": value for name, value in zip(self.outputs, scores)},
        )


# The kinds of task whose labels lie in time: beats and segments.

_BEAT_SPREAD_SECONDS = 0.08  # a probe's target falls to 0 this far from a beat
_CHORD_COMPARISONS = {"root": mir_eval.chord.root, "majmin": mir_eval.chord.majmin, "sevenths": mir_eval.chord.sevenths}


def _f_measure(true: np.ndarray, predicted: np.ndarray) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about a track in which no beat is found, which scores 0
        return float(mir_eval.beat.f_measure(true, predicted))


class Beats(Kind):
    name, metric, loss, rate_hz, context = "beats", "F-measure", "flags", 25, 1

    def __init__(self, labels: LabelColumns) -> None:
        (column,) = labels.columns.values()
        self.outputs, self._cells, self.beats = ["beat"], column, [beats.times for beats in labels.annotations]
        self.downbeats = [beats.downbeats for beats in labels.annotations]
        self.texts = [" ".join(f"{time:.3f}" for time in times) for times in self.beats]

    @property
    def truth(self) -> object:
        return self.texts, [None if times is None else times.tolist() for times in self.downbeats]

    def targets(self, row: int, samples: int) -> np.ndarray:
        _refuse_later(self._cells[row], beats := self.beats[row], samples / self.rate_hz)
        times = (np.arange(samples) + 0.5) / self.rate_hz
        later = np.searchsorted(beats, times)
        distances = np.abs(times - beats[np.clip([later - 1, later], 0, len(beats) - 1)]).min(axis=0)
        return (1 - distances / _BEAT_SPREAD_SECONDS).clip(0)[:, None].astype(np.float32)

    def selection_score(self, targets: np.ndarray, outputs: np.ndarray) -> float:
        return -float(np.square(targets - outputs).mean())

    def measure(self, rows: Sequence[int], outputs: Sequence[np.ndarray]) -> Metrics:
        # A probe's output is seldom far below its mean, where the tracker expects probabilities near 0.
        curves = ((output[:, 0] - np.quantile(output, 0.25)).clip(0) for output in outputs)
        return self.measure_beats(rows, [(track_beats(curve, self.rate_hz) + 0.5) / self.rate_hz for curve in curves])

    def measure_beats(
        self, rows: Sequence[int], beats: Sequence[np.ndarray], downbeats: Sequence[np.ndarray | None] = ()
    ) -> Metrics:
        """Score the times of each row's beats, and of its downbeats where both sides have them."""
        pairs = ((self.downbeats[row], times) for row, times in zip(rows, downbeats))
        bars = [_f_measure(true, times) for true, times in pairs if true is not None and times is not None]
        return Metrics(
            _mean_of([_f_measure(self.beats[row], times) for row, times in zip(rows, beats)]),
            [" ".join(f"{time:.3f}" for time in times) for times in beats],
            {"downbeat_f_measure": float(np.mean(bars))} if bars else {},
        )


class Segments(Kind):
    name, metric, rate_hz = "segments", "accuracy over time", 5

    def __init__(self, labels: LabelColumns) -> None:
        (column,) = labels.columns.values()
        self._cells, self.texts = column, [cell.text for cell in column]
        given = list(dict.fromkeys(label for row in labels.annotations for label in row.labels))
        self.are_chords = are_chords(given)
        names = chord_names(given) if self.are_chords else dict(zip(given, parse_names(given, labels.where)))
        self.outputs = sorted(set(names.values()) - ({UNKNOWN} if self.are_chords else set()))
        if self.are_chords and (others := [name for name in self.outputs if not is_chord(name)]):
            logger.warning(
                "%s: these labels are not understood as chords, so they are compared as text and are not learnt from "
                "transposed audio: %s. Write them in Harte's syntax, such as C:7(b9).",
                *(labels.where, listed(others, 8)),
            )
        places = {name: place for place, name in enumerate(self.outputs)}
        self.spans = [row.times for row in labels.annotations]
        self.labels = [np.array([places.get(names[label], -1) for label in row.labels]) for row in labels.annotations]
        if len(self.outputs) < 2:
            raise UserError(f"The files in {labels.where} have fewer than two labels. Choose another target.")

    @property
    def truth(self) -> object:
        return self.outputs, [array.tolist() for array in (*self.spans, *self.labels)]

    def _labels_at(self, row: int, times: np.ndarray) -> np.ndarray:
        """Return the index of the label at each time, or -1 where there is none."""
        return np.array(mir_eval.util.interpolate_intervals(self.spans[row], self.labels[row], times, -1))

    def targets(self, row: int, samples: int) -> np.ndarray:
        _refuse_later(self._cells[row], self.spans[row][:, 0], samples / self.rate_hz)
        labels = self._labels_at(row, (np.arange(samples) + 0.5) / self.rate_hz)[:, None]
        return np.where(labels < 0, np.nan, labels == np.arange(len(self.outputs))).astype(np.float32)

    def measure(self, rows: Sequence[int], outputs: Sequence[np.ndarray]) -> Metrics:
        def segments(output: np.ndarray) -> list[Segment]:
            times = (np.arange(len(output)) + 0.5) / self.rate_hz
            return as_segments(output.argmax(axis=1), self.outputs, times, len(output) / self.rate_hz)

        return self.measure_segments(rows, list(map(segments, outputs)))

    def measure_segments(self, rows: Sequence[int], predicted: Sequence[Sequence[Segment]]) -> Metrics:
        """Score each row's segments, which cover its audio."""
        scores, seconds, confusions = [], [], Counter[tuple[str, str]]()
        for row, segments in zip(rows, predicted):
            ends = np.array([segment.end for segment in segments])
            edges = np.union1d([0, *ends], self.spans[row].clip(max=ends[-1]))  # nothing changes between two of them
            middles, own = (edges[:-1] + edges[1:]) / 2, Counter[tuple[str, str]]()
            for true, place, length in zip(self._labels_at(row, middles), ends.searchsorted(middles), np.diff(edges)):
                if true >= 0:
                    own[self.outputs[true], segments[place].label] += length
            seconds.append(total := sum(own.values()))
            scores.append(sum(length for (true, guess), length in own.items() if true == guess) / (total or 1))
            confusions.update(own)
        texts = [";".join(f"{segment.start:g} {segment.label}" for segment in segments) for segments in predicted]
        return Metrics(_mean_of(scores, seconds), texts, _chord_scores(confusions) if self.are_chords else {})


def _chord_scores(confusions: Counter[tuple[str, str]]) -> dict[str, float]:
    """Return MIREX's coarser scores, given the seconds for which each true label met each predicted one."""
    pairs = [(true, guess if is_chord(guess) else UNKNOWN) for true, guess in confusions]
    kept = [is_chord(true) for true, _ in pairs]
    if not any(kept):
        return {}
    (true, guessed), seconds = zip(*itertools.compress(pairs, kept)), np.array(list(confusions.values()))[kept]
    results = {name: compare(true, guessed) for name, compare in _CHORD_COMPARISONS.items()}
    return {
        f"chord_{name}": float(np.average(hits[hits >= 0], weights=seconds[hits >= 0]))
        for name, hits in results.items()
        if (hits >= 0).any()
    }


def _refuse_later(cell: Cell, times: np.ndarray, seconds: float) -> None:
    if np.sum(times > seconds + 1) > len(times) / 10:
        raise cell.error(
            f"its times reach {times[-1]:g} s, but its audio has {seconds:.1f} s. Check that they belong together."
        )


BY_NAME: dict[str, type[Kind]] = {kind.name: kind for kind in (Classes, Tags, Numbers, Keys, Beats, Segments)}

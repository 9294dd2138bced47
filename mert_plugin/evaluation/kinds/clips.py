"""The kinds of task that have one label for a whole clip."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

import mir_eval
import numpy as np
from scipy import stats
from sklearn import metrics

from mert_plugin.errors import UserError
from mert_plugin.evaluation.kinds.base import Kind, Labels, Metrics, mean_of
from mert_plugin.music.keys import KEYS, transposed_key
from mert_plugin.tables import cells as read
from mert_plugin.tables.faults import each
from mert_plugin.tables.sheet import Cell
from mert_plugin.tables.tags import sure_list

TRANSPOSED_CLIPS = 1200  # a key probe gets about this many transposed copies, so a large table takes little longer
_SEMITONES = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6)


def implied_kind(column: Sequence[Cell]) -> tuple[str, Cell]:
    """Infer the kind of task from a column. Also return a cell that shows it."""
    if joined := sure_list(column):
        return "tags", joined
    if all(read.is_number(cell.text) for cell in column):
        distinct = {read.tidy(cell.text) for cell in column}
        fractions = [cell for cell in column if not read.tidy(cell.text).lstrip("-").isdecimal()]
        if len(distinct) > (min(20, len(column) // 2) if fractions else max(10, len(column) // 2)):
            return "regression", (fractions or column)[0]
    return "class", column[0]


class Classes(Kind):
    name, metric = "class", "accuracy"

    def __init__(self, labels: Labels) -> None:
        columns, where = labels.columns, labels.where
        (column,) = columns.values()
        kind, cell = implied_kind(column)
        if kind != "class":
            raise cell.error(f"values like {cell.text[:40]!r} are not classes. Set the kind to {kind}, or rename them.")
        self.strata = self.texts = read.names([cell.text for cell in column], where)
        self.outputs = sorted(set(self.texts))
        self._index = {name: index for index, name in enumerate(self.outputs)}
        if len(self.outputs) < 2:
            raise UserError(f"{where} has fewer than two classes. Choose another target.")
        if max(Counter(self.texts).values()) < 2:
            raise UserError(
                f"{where} has a different class in every row, so none can be learnt. Choose another target."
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
        return Metrics(mean_of(list(map(str.__eq__, true, predicted))), predicted, {"macro_f1": f1})


class Keys(Classes):
    name, metric = "key", "MIREX score"

    def __init__(self, labels: Labels) -> None:
        (column,) = labels.columns.values()
        self.texts = read.keys(column)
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
        return Metrics(mean_of(scores), predicted, {"accuracy": float(np.mean(np.array(scores) == 1))})


class Tags(Kind):
    name, metric, loss, resamples = "tags", "ROC-AUC", "flags", 200

    def __init__(self, labels: Labels) -> None:
        columns, where = labels.columns, labels.where
        first, *others = columns.values()
        if others or read.are_flags(first):
            self.outputs, self._flags = list(columns), np.stack(each(read.flags, columns.values()), axis=1)
        else:
            pairs = [(row, tag) for row, cell in enumerate(first) for tag in cell.text.split(";") if tag.strip()]
            names, places = np.unique(read.names([tag for _, tag in pairs], where), return_inverse=True)
            self.outputs, self._flags = names.tolist(), np.zeros((len(first), len(names)), int)
            self._flags[[row for row, _ in pairs], places] = 1
        self.texts = [";".join(itertools.compress(self.outputs, row)) for row in self._flags]
        if not self._flags.std(axis=0).any():
            raise UserError(f"{where} has the same tags in every row. Choose another target.")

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

    def __init__(self, labels: Labels) -> None:
        columns, where = labels.columns, labels.where
        self.outputs, self._values = list(columns), np.stack(each(read.numbers, columns.values()), axis=1)
        self.texts = [" ".join(f"{value:.10g}" for value in row) for row in self._values]
        if not np.ptp(self._values, axis=0).all():
            raise UserError(f"{where} has the same number in every row. Choose another target.")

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

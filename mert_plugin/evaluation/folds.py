"""Which rows a probe is fitted on, selected on, and scored on."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from mert_plugin.core.errors import UserError
from mert_plugin.evaluation.splits import joined
from mert_plugin.evaluation.table import Table

FOLDS, INNER_FOLDS = 5, 3
LEAST_RESAMPLED_GROUPS = 4  # fewer say too little about how groups differ to give an interval
MANY_GROUPS = 500  # scikit-learn balances a few large groups best, but takes 0.2 ms for each

Fold = tuple[np.ndarray, np.ndarray]  # rows to fit on, and rows to score


def _divided(rows: np.ndarray, folds: np.ndarray) -> list[Fold]:
    return [(rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds)]


def _greedy_folds(strata: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Return each row's fold. Groups go, largest first, to the fold with the fewest rows of their first stratum."""
    _, firsts, places, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    shuffled = np.random.default_rng(0).permutation(len(sizes))
    order = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    loads: dict[str, list[int]] = defaultdict(lambda: [0] * count)
    totals, folds = [0] * count, []
    for stratum, size in zip(strata[firsts[order]].tolist(), sizes[order].tolist()):
        folds.append(fold := min(zip(loads[stratum], totals, range(count)))[2])
        loads[stratum][fold] += size
        totals[fold] += size
    return np.array(folds)[np.argsort(order)][places]


class Folds:
    """Outer folds give the score. Inner folds, among each one's training rows, choose the layer and the penalty."""

    def __init__(self, table: Table, recordings: Sequence[Hashable], left_out: Collection[int] = ()) -> None:
        """Rows of one recording stay together, as do those of one group. Rows in `left_out` are in no fold."""
        self._path, count = table.task.table, len(table.audio)
        self.groups = joined(recordings, table.groups or recordings)
        self.left_out, rows = left_out, np.setdiff1d(np.arange(count), np.array(list(left_out), int))
        self._strata = np.array(table.kind.strata or [""] * count)
        train, valid, test = (rows[np.array(table.parts)[rows] == split] for split in ("train", "valid", "test"))
        self._own = np.array(table.folds or [""] * count)
        if table.splits is None and table.folds:
            self.outer = self._own_folds(rows, count)
            self.description = f"the file's {len(self.outer)} folds"
        elif table.splits is None:
            self.outer = self._folds(rows, FOLDS)
            self.description = f"{len(self.outer)}-fold cross-validation" + (" by group" if table.groups else "")
        elif not len(train) or len(test if len(test) else valid) < 2:
            raise UserError(f"{self._path}: the split column needs train rows, and valid or test rows. Add some.")
        else:
            self.outer = [(train, test if len(test) else valid)]
            self.description = f"the file's {'test' if len(test) else 'valid'} split"
        has_valid = len(valid) and len(test)
        self.inner = [[(train, valid)] if has_valid else self._inner(fit) for fit, _ in self.outer]
        self.scored = np.sort(np.concatenate([rows for _, rows in self.outer]))

    def _own_folds(self, rows: np.ndarray, most: int) -> list[Fold]:
        """Return the table's own folds among `rows`, merged if there are more than `most`."""
        return _divided(rows, np.unique(self._own[rows], return_inverse=True)[1] % most)

    def _inner(self, rows: np.ndarray) -> list[Fold]:
        own = set(self._own[rows].tolist())
        return self._own_folds(rows, INNER_FOLDS) if len(own) > 1 and "" not in own else self._folds(rows, INNER_FOLDS)

    def _folds(self, rows: np.ndarray, count: int) -> list[Fold]:
        strata, groups = self._strata[rows], self.groups[rows]
        distinct = len(np.unique(groups))
        count = min(count, distinct, max(Counter(strata.tolist()).values()))
        if count < 2:
            raise UserError(f"{self._path} has too few rows of each class, or too few groups, to cross-validate.")
        is_grouped = distinct < len(rows)
        if is_grouped and distinct > MANY_GROUPS:
            return _divided(rows, _greedy_folds(strata, groups, count))
        splitter = (StratifiedGroupKFold if is_grouped else StratifiedKFold)(count, shuffle=True, random_state=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about rare classes
            folds = splitter.split(rows, strata, groups if is_grouped else None)
            return [(rows[fit], rows[score]) for fit, score in folds if len(fit) and len(score)]

    def resamples(self, count: int) -> list[np.ndarray]:
        """Draw bootstrap resamples of the scored groups, as a weight for each row. All models get the same ones."""
        _, groups = np.unique(self.groups[self.scored], return_inverse=True)
        size, rng = groups.max() + 1, np.random.default_rng(0)
        if size < LEAST_RESAMPLED_GROUPS:
            return []
        return [
            np.bincount(rng.integers(size, size=size), minlength=size).astype(np.uint8)[groups] for _ in range(count)
        ]

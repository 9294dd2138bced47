"""Which rows a probe is fitted on, chosen on, and scored on."""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from mert_plugin.errors import UserError
from mert_plugin.evaluation.table import Table
from mert_plugin.groups import joined

FOLDS, INNER_FOLDS = 5, 3

Fold = tuple[np.ndarray, np.ndarray]  # rows to fit on, and rows to score


class Folds:
    """Outer ones to score on; and for each, inner ones among its other rows to choose a layer and a penalty on."""

    def __init__(self, table: Table, contents: Sequence[str]) -> None:
        """Rows with the same `contents` stay together, as do those of a group."""
        self._path, count = table.task.table, len(table.audio)
        self.groups = joined(contents, table.groups or contents)
        self._strata = np.array(table.kind.strata or [""] * count)
        train, valid, test = (np.flatnonzero(np.array(table.splits or [""]) == s) for s in ("train", "valid", "test"))
        if table.splits is None:
            self.outer = self._folds(np.arange(count), FOLDS)
            self.description = f"{len(self.outer)}-fold cross-validation" + (" by group" if table.groups else "")
        elif not len(train) or len(test if len(test) else valid) < 2:
            raise UserError(f"{self._path}: the split column needs train rows, and valid or test rows. Add some.")
        else:
            self.outer = [(train, test if len(test) else valid)]
            self.description = f"the file's {'test' if len(test) else 'valid'} split"
        has_valid = len(valid) and len(test)
        self.inner = [[(train, valid)] if has_valid else self._folds(fit, INNER_FOLDS) for fit, _ in self.outer]
        self.scored = np.sort(np.concatenate([rows for _, rows in self.outer]))

    def _folds(self, rows: np.ndarray, count: int) -> list[Fold]:
        strata, groups = self._strata[rows], self.groups[rows]
        count = min(count, len(set(groups)), max(Counter(strata).values()))
        if count < 2:
            raise UserError(f"{self._path} has too few rows of each class, or too few groups, to cross-validate.")
        is_grouped = len(set(groups)) < len(rows)
        splitter = (StratifiedGroupKFold if is_grouped else StratifiedKFold)(count, shuffle=True, random_state=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of rare classes
            folds = splitter.split(rows, strata, groups if is_grouped else None)
            return [(rows[fit], rows[score]) for fit, score in folds if len(fit) and len(score)]

    def resamples(self, count: int) -> list[np.ndarray]:
        """How often each scored row counts when their groups are drawn with replacement. The same for all models."""
        _, groups = np.unique(self.groups[self.scored], return_inverse=True)
        groups = groups if groups.any() else np.arange(len(groups))
        size, rng = groups.max() + 1, np.random.default_rng(0)
        return [
            np.bincount(rng.integers(size, size=size), minlength=size).astype(np.uint8)[groups] for _ in range(count)
        ]

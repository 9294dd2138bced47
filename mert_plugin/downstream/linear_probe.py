"""Cross-validated logistic regression on each layer. Test folds have no say in which layer is chosen."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from mert_plugin.downstream.label_table import Example
from mert_plugin.errors import UserError

FOLDS, INNER_FOLDS = 5, 3

Fold = tuple[np.ndarray, np.ndarray]  # rows to fit on, and rows to score


@dataclass(frozen=True)
class Score:
    accuracy: float  # with the layer that each fold chose on its training rows
    layers: list[float]
    best_layer: int  # the one chosen most often


class Protocol:
    """The folds for some examples: outer ones to score on, and inner ones to choose a layer on."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.labels = np.array([example.label for example in examples])
        # A file that is listed twice must not be on both sides of a fold.
        self._groups = np.array([example.group or str(example.audio) for example in examples])
        splits = np.array([example.split or "" for example in examples])
        train, valid, test = (np.flatnonzero(splits == name) for name in ("train", "valid", "test"))
        if not splits[0]:
            self.outer = self._folds(np.arange(len(examples)), FOLDS)
            self.description = f"{len(self.outer)}-fold cross-validation" + (" by group" if examples[0].group else "")
        elif not len(train) or not len(valid) + len(test):
            raise UserError("The split column needs train rows, and valid or test rows. Add some, or remove it.")
        else:
            self.outer = [(train, test if len(test) else valid)]
            self.description = f"the file's {'test' if len(test) else 'valid'} split"
        has_valid = len(valid) and len(test)
        self._inner = [[(train, valid)] if has_valid else self._folds(fit, INNER_FOLDS) for fit, _ in self.outer]

    def _folds(self, rows: np.ndarray, count: int) -> list[Fold]:
        labels, groups = self.labels[rows], self._groups[rows]
        count = min(count, len(set(groups)), max(Counter(labels).values()))
        if count < 2:
            raise UserError("There are too few examples of each class, or too few groups, to cross-validate. Add more.")
        grouped = len(set(groups)) < len(rows)
        splitter = (StratifiedGroupKFold if grouped else StratifiedKFold)(count, shuffle=True, random_state=0)
        with _quiet():
            folds = splitter.split(rows, labels, groups if grouped else None)
            return [(rows[fit], rows[score]) for fit, score in folds if len(fit) and len(score)]

    def _correct(self, features: np.ndarray, fold: Fold) -> int:
        fit, score = fold
        if len(set(self.labels[fit])) == 1:
            return int((self.labels[score] == self.labels[fit[0]]).sum())
        classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
        return int(
            (classifier.fit(features[fit], self.labels[fit]).predict(features[score]) == self.labels[score]).sum()
        )

    @property
    def scored(self) -> int:
        return sum(len(score) for _, score in self.outer)

    def majority(self) -> float:
        """The accuracy of always answering the commonest class of the training rows."""
        hits = (self.labels[score] == Counter(self.labels[fit]).most_common(1)[0][0] for fit, score in self.outer)
        return sum(int(hit.sum()) for hit in hits) / self.scored

    def score(self, features: np.ndarray) -> Score:
        """`features`: [examples, layers, width]."""
        layers = list(features.astype(np.float64).swapaxes(0, 1))
        # These matrices are small: more threads would only contend.
        with _quiet(), threadpool_limits(1 if features[:, 0].size < 5e6 else None):
            correct = np.array([[self._correct(layer, fold) for layer in layers] for fold in self.outer])
            chosen = [
                int(np.argmax([sum(self._correct(layer, fold) for fold in inner) for layer in layers]))
                if len(layers) > 1
                else 0
                for inner in self._inner
            ]
        accuracy = correct[np.arange(len(chosen)), chosen].sum() / self.scored
        return Score(
            float(accuracy), (correct.sum(axis=0) / self.scored).tolist(), Counter(chosen).most_common(1)[0][0]
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """scikit-learn warns of rare classes and of its iteration limit once for each of hundreds of fits."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield

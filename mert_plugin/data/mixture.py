"""The corpora of a run. Training draws on all by their weights, and each is validated apart."""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.data.corpus import Corpus, Split, open_corpora
from mert_plugin.data.recordings import SharedMusic

logger = logging.getLogger(__name__)


class MixedSplit:
    """The training splits of several corpora as one. Their rows are numbered one after the other.

    A clip that is drawn again within an epoch gets a row number beyond the last, so that each draw has its own crop.
    """

    def __init__(self, parts: Sequence[Split], weights: Sequence[float]) -> None:
        self.parts, self.options = parts, parts[0].options
        self.is_remote = any(part.is_remote for part in parts)
        self._firsts = np.cumsum([0, *(len(part.manifest) for part in parts)])
        sizes = np.array([len(part.rows) for part in parts])
        self._counts = sizes
        if weights:
            shares = np.array(weights) if sizes.all() else np.array(weights) / np.array(weights)[sizes > 0].sum()
            self._counts = np.maximum(1, np.rint(shares * sizes.sum())).astype(int) * (sizes > 0)

    @functools.cached_property
    def rows(self) -> np.ndarray:
        return np.concatenate([first + part.rows for first, part in zip(self._firsts, self.parts)])

    def drawn_rows(self, rng: np.random.Generator) -> np.ndarray:
        """The rows of one epoch, which has as many clips as the corpora together.

        A corpus that is too small for its share is repeated whole, and the rest of each share is a fresh sample.
        """
        total = int(self._firsts[-1])
        most_rounds = max((int(count) - 1) // max(1, len(part.rows)) for part, count in zip(self.parts, self._counts))
        dtype, drawn = np.int32 if total * (most_rounds + 1) < 2**31 else np.int64, []
        for first, part, count in zip(self._firsts.tolist(), self.parts, self._counts.tolist()):
            if not count:
                continue
            rounds, rest = divmod(count - 1, len(part.rows))
            drawn.append(first + rng.choice(part.rows, rest + 1, replace=False).astype(dtype, copy=False))
            drawn.append(((first + total * np.arange(1, rounds + 1)).astype(dtype)[:, None] + part.rows).ravel())
        return np.concatenate(drawn)

    def locate(self, row: int) -> tuple[Split, int]:
        row %= self._firsts[-1]
        index = int(np.searchsorted(self._firsts, row, side="right")) - 1
        return self.parts[index], int(row - self._firsts[index])

    def first_row(self, part: Split) -> int:
        """The number that the first row of `part` has here."""
        return int(self._firsts[self.parts.index(part)])

    def track_rows(self, row: int) -> range:
        """The rows of the same track as `row`, in the numbering of a clip's first draw in an epoch."""
        part, own_row = self.locate(row)
        first, rows = self.first_row(part), part.track_rows(own_row)
        return range(first + rows.start, first + rows.stop)

    def usable_samples(self, rows: np.ndarray) -> np.ndarray:
        rows = rows % self._firsts[-1]
        samples, owners = np.zeros(len(rows), np.int64), np.searchsorted(self._firsts, rows, side="right") - 1
        for index, part in enumerate(self.parts):
            samples[owners == index] = part.usable_samples(rows[owners == index] - self._firsts[index])
        return samples


AnySplit = Split | MixedSplit


class Mixture:
    """The splits of a run by name. `train` draws on all corpora; `valid_FOLDER` is a further corpus's own split."""

    def __init__(self, first: Corpus, options: TaskOptions) -> None:
        self._first, self._options = first, options
        self._mixed: dict[str, MixedSplit] = {}

    @functools.cached_property
    def corpora(self) -> list[Corpus]:
        others = open_corpora(self._options)[1:]
        for other in others:
            self._refuse_other_teachers(other)
            other.forget_labels()
            other.read_as(self._first.label_sets)
        return [self._first, *others]

    @property
    def is_remote(self) -> bool:
        return any(corpus.is_remote for corpus in self.corpora)

    def _refuse_other_teachers(self, other: Corpus) -> None:
        first, folder = self._first.data, other.data
        verdicts = {name: each.has_teacher_of(other.label_sets[name]) for name, each in self._first.label_sets.items()}
        for name in (name for name, verdict in verdicts.items() if verdict is False):
            raise UserError(
                f"The {name} labels of {first} and {folder} come from different teachers, so their codes mean "
                f"different things. Label a fresh corpus with `mert prepare MUSIC DATA --teacher-from {folder}`."
            )
        if None in verdicts.values():
            logger.warning(
                "It is not known whether %s and %s have the same teacher. The run assumes that they do.", first, folder
            )

    @functools.cached_property
    def _overlap(self) -> SharedMusic:
        return SharedMusic(self.corpora)

    def _without_shared_music(self, parts: list[Split]) -> list[Split]:
        left_out = [self._overlap.rows_left_out(position, part.manifest) for position, part in enumerate(parts)]
        parts = [part.without(rows) if len(rows) else part for part, rows in zip(parts, left_out)]
        if not any(len(part.rows) for part in parts):
            raise UserError("Every training track is a validation track of another corpus. Give only one --data.")
        for part in (part for part in parts if not len(part.rows)):
            logger.warning("All music of %s is in another corpus too, which gets its share.", part.manifest.path)
        return parts

    def owner(self, name: str) -> tuple[Corpus, str]:
        """The corpus that a split belongs to, and the split's name in that corpus."""
        for split in ("train", "valid"):
            if name in (names := self._options.other_splits(split)):
                return self.corpora[1 + names.index(name)], split
        return self._first, name

    def split(self, name: str) -> AnySplit:
        corpus, own_name = self.owner(name)
        if corpus is not self._first or not name.startswith("train") or len(self.corpora) == 1:
            return corpus.split(own_name)
        if name not in self._mixed:
            parts = [corpus.split(name), *(other.split("train") for other in self.corpora[1:])]
            mixed = MixedSplit(self._without_shared_music(parts), self._options.corpus_weights)
            self._mixed = {**dict(list(self._mixed.items())[-1:]), name: mixed}  # reads run ahead into the next shard
        return self._mixed[name]

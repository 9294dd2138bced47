"""The corpora of a run. Training draws on all by their weights, and each is validated apart."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import cache_folder, digest, locked, node_cache_folder, read_json, write_json
from mert_plugin.core.urls import Url
from mert_plugin.data.corpus import Corpus, Split
from mert_plugin.data.generations import RECORD
from mert_plugin.data.layout import PackedLayout, layouts_of
from mert_plugin.data.packed import open_corpus
from mert_plugin.data.recordings import Catalogue, open_catalogue, tracks_of
from mert_plugin.data.unpacked import AnyManifest

logger = logging.getLogger(__name__)


# Music that the corpora of a mixture share.
# No corpus's validation track is trained on through another corpus. A recording in several training sets counts once:
# it stays in the smallest, so that a small corpus that was given a high weight keeps all its music.

_VERSION = 2  # of the rule, and of the cached answers
_SEARCHED_AT_ONCE = 10_000  # recordings, whose fingerprints are in memory together


class SharedMusic:
    """Every rank gets the same answer. One of them works it out, and later starts reuse it."""

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self._corpora, self._key = corpora, digest(_VERSION, [_state(corpus) for corpus in corpora])
        found = _cached(self._key, self._compare)
        self._left_out = [{*each["validation"], *each["copies"]} for each in found]
        for corpus, each in zip(corpora, found):
            if each["validation"] or each["copies"]:
                logger.info(
                    "%s: left out of training are %d tracks that another corpus validates on, and %d that another "
                    "corpus trains on.",
                    *(corpus.layout.data, len(each["validation"]), len(each["copies"])),
                )

    def rows_left_out(self, position: int, manifest: AnyManifest) -> np.ndarray:
        """The rows of a training manifest of the corpus at `position` that must not be trained on."""
        keys = self._left_out[position]

        def find() -> list[tuple[int, int]]:
            return [(rows.start, rows.stop) for key, rows in tracks_of(manifest) if key in keys]

        spans = _cached(digest(self._key, position, str(manifest.path), manifest.content()), find) if keys else []
        return np.fromiter(itertools.chain.from_iterable(itertools.starmap(range, spans)), np.int64)

    def _compare(self) -> list[dict[str, list[str]]]:
        logger.info("Looking for music that the corpora share; later starts reuse the result.")
        count, sizes = len(self._corpora), [_training_samples(corpus) for corpus in self._corpora]
        validation: list[set[str]] = [set() for _ in range(count)]
        copies: list[set[str]] = [set() for _ in range(count)]
        with ExitStack() as stack:
            catalogues = [stack.enter_context(open_catalogue(corpus)) for corpus in self._corpora]
            for one, other in itertools.permutations(range(count), 2):
                validation[other] |= _trained_on(catalogues[one], "valid", catalogues[other])
                if (sizes[one], one) < (sizes[other], other):
                    copies[other] |= _trained_on(catalogues[one], "train", catalogues[other])
        return [{"validation": sorted(held), "copies": sorted(same - held)} for held, same in zip(validation, copies)]


def _trained_on(source: Catalogue, split: str, target: Catalogue) -> set[str]:
    """The training tracks of `target` that `split` of `source` has too. For validation, a shared excerpt is enough."""
    recordings, keys = source.recordings(split), set()
    while some := list(itertools.islice(recordings, _SEARCHED_AT_ONCE)):
        found = itertools.chain.from_iterable(target.find(some, source))
        keys |= {each.key for each in found if each.split == "train" and (each.is_copy or split == "valid")}
    return keys


def _training_samples(corpus: Corpus) -> int:
    if isinstance(corpus.layout, PackedLayout):
        return corpus.layout.generation.splits["train"].samples
    names = [name for name in corpus.layout.splits_found() if name.startswith("train")]
    return sum(int(corpus.manifest(name).samples.sum()) for name in (["train"] if "train" in names else names))


def _state(corpus: Corpus) -> object:
    """A value that changes when the corpus does."""
    if isinstance(layout := corpus.layout, PackedLayout):
        return layout.generation.id
    files = [layout.data / RECORD, *map(layout.manifest, layout.splits_found())]
    return [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files if file.is_file()]


def _cache() -> Path:
    """In the user's cache, where a job that is queued again on other nodes finds it; or else on this node."""
    with suppress(OSError):
        (folder := cache_folder() / "overlaps").mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return node_cache_folder()


def _cached(key: str, compute: Callable[[], Any]) -> Any:
    file = _cache() / f"{key}.json"
    with locked(file.with_suffix(".lock")):
        with suppress(UserError):
            return read_json(file)
        result = compute()
        with suppress(OSError):  # a full disk only costs the next start some time
            write_json(file, result)
        return result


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
        others = []
        for layout in layouts_of(self._options)[1:]:
            self._refuse_other_teachers(open_corpus(layout, self._options))
            others.append(open_corpus(layout, self._options))
            others[-1].read_as(self._first.label_sets)
        return [self._first, *others]

    @property
    def is_remote(self) -> bool:
        return any(isinstance(data, Url) for data in self._options.corpora)

    def _refuse_other_teachers(self, other: Corpus) -> None:
        first, folder = self._first.layout.data, other.layout.data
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

"""Which recordings a corpus has, by their sound or their digests."""

import itertools
import logging
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import cache_folder, digest, locked, node_cache_folder, read_json, write_json
from mert_plugin.core.parallel import in_threads
from mert_plugin.data.catalog import (
    CatalogReader,
    open_record,
)
from mert_plugin.data.corpus import REMOTE_THREADS, ClipIndex, Corpus

logger = logging.getLogger(__name__)

# Which recordings a corpus has, in a form that another corpus can be searched for.


class Recording(NamedTuple):
    key: str  # identifies it in its own corpus: see `ClipIndex.tracks`
    digests: tuple[str, ...]  # any of these identifies it in another corpus
    track: Any = None  # its entry in the corpus's record, if that has fingerprints


class Found(NamedTuple):
    key: str
    split: str
    is_copy: bool  # whether it is a copy of the recording that was looked for, and not only shares material with it


class Catalogue(ABC):
    @abstractmethod
    def recordings(self, split: str) -> Iterator[Recording]:
        """The recordings in `train` or in `valid`."""

    @abstractmethod
    def find(self, recordings: Sequence[Recording], source: "Catalogue") -> list[list[Found]]:
        """For each of these recordings of `source`, the tracks here that share its audio."""


class _ByDigest(Catalogue):
    """For a corpus without fingerprints. It finds tracks with the same samples, and clips that are the same file."""

    def __init__(self, corpus: Corpus) -> None:
        names = corpus.splits_found()
        training = ["train"] if "train" in names else [name for name in names if name.startswith("train")]
        splits = {"train": training, "valid": [name for name in names if name.startswith("valid")]}
        self._recordings = {
            split: [each for name in parts for each in self._read(corpus.manifest(name))]
            for split, parts in splits.items()
        }
        self._by_digest: dict[str, list[Found]] = defaultdict(list)
        for split, recordings in self._recordings.items():
            for recording in recordings:
                for each in recording.digests:
                    self._by_digest[each].append(Found(recording.key, split, True))

    @staticmethod
    def _read(manifest: ClipIndex) -> Iterator[Recording]:
        return (Recording(key, manifest.track_digests(key, rows)) for key, rows in manifest.tracks())

    def recordings(self, split: str) -> Iterator[Recording]:
        return iter(self._recordings[split])

    def find(self, recordings: Sequence[Recording], source: Catalogue) -> list[list[Found]]:
        return [[found for digest in each.digests for found in self._by_digest.get(digest, ())] for each in recordings]


class _BySound(Catalogue):
    """For a corpus whose record has fingerprints. It also finds re-encoded, quieter and trimmed copies."""

    def __init__(self, record: CatalogReader, corpus: Corpus) -> None:
        self._record, self._key = record, corpus.track_key

    def recordings(self, split: str) -> Iterator[Recording]:
        return (Recording(self._key(track), tuple(track.digests), track) for track in self._record.tracks(split))

    def find(self, recordings: Sequence[Recording], source: Catalogue) -> list[list[Found]]:
        digests = ([digest for digest in each.digests if os.sep not in digest] for each in recordings)
        same = ([track for digest in each for track in self._record.with_digest(digest)] for each in digests)
        found = [[Found(self._key(track), track.split, True) for track in tracks] for tracks in same]
        if isinstance(source, _BySound):
            loaded = in_threads(source._record.fingerprint, [each.track for each in recordings], REMOTE_THREADS)
            prints = {position: each for position, each in enumerate(loaded) if each}
            for position, matches in zip(prints, self._record.find_all(list(prints.values()))):
                found[position] += [
                    Found(self._key(track), track.split, match.second_is_copy) for track, match in matches
                ]
        return found


@contextmanager
def open_catalogue(corpus: Corpus) -> Iterator[Catalogue]:
    with open_record(corpus.data) if corpus.is_managed else nullcontext() as record:
        yield _BySound(record, corpus) if record else _ByDigest(corpus)


# Music that the corpora of a mixture share.
# No corpus's validation track is trained on through another corpus. A recording in several training sets counts once:
# it stays in the smallest, so that a small corpus that was given a high weight keeps all its music.

_VERSION = 2  # of the rule, and of the cached answers
_SEARCHED_AT_ONCE = 10_000  # recordings, whose fingerprints are in memory together


class SharedMusic:
    """Every rank gets the same answer. One of them works it out, and later starts reuse it."""

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self._corpora, self._key = corpora, digest(_VERSION, [corpus.version() for corpus in corpora])
        found = _cached(self._key, self._compare)
        self._left_out = [{*each["validation"], *each["copies"]} for each in found]
        for corpus, each in zip(corpora, found):
            if each["validation"] or each["copies"]:
                logger.info(
                    "%s: left out of training are %d tracks that another corpus validates on, and %d that another "
                    "corpus trains on.",
                    *(corpus.data, len(each["validation"]), len(each["copies"])),
                )

    def rows_left_out(self, position: int, manifest: ClipIndex) -> np.ndarray:
        """The rows of a training manifest of the corpus at `position` that must not be trained on."""
        keys = self._left_out[position]

        def find() -> list[tuple[int, int]]:
            return [(rows.start, rows.stop) for key, rows in manifest.tracks() if key in keys]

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
    names = [name for name in corpus.splits_found() if name.startswith("train")]
    return sum(int(corpus.manifest(name).samples.sum()) for name in (["train"] if "train" in names else names))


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

"""The recordings that the corpora of a mixture share, found by their sound or else by their digests.

No corpus's validation track is trained on through another corpus. A recording in several training sets counts once:
it stays in the smallest, so that a small corpus that was given a high weight keeps all its music.
"""

import functools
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
from mert_plugin.data.catalog import CatalogReader, open_catalog
from mert_plugin.data.corpus import REMOTE_THREADS, ClipIndex, Corpus
from mert_plugin.dsp.fingerprints import Fingerprint

logger = logging.getLogger(__name__)

_VERSION = 2  # of the rule, and of the cached answers
_SEARCHED_AT_ONCE = 10_000  # recordings, whose fingerprints are in memory together


class Recording(NamedTuple):
    key: str  # identifies it in its own corpus: see `ClipIndex.tracks`
    digests: tuple[str, ...]  # any of these identifies it in another corpus
    fingerprint: Callable[[], Fingerprint | None] | None = None  # reads it, if its corpus has fingerprints


class Found(NamedTuple):
    key: str
    split: str
    is_copy: bool  # whether it is a copy of the recording that was looked for, and not only shares material with it


class _Recordings(ABC):
    """The recordings of one corpus."""

    @abstractmethod
    def recordings(self, split: str) -> Iterator[Recording]:
        """The recordings in `train` or in `valid`."""

    @abstractmethod
    def find(self, recordings: Sequence[Recording]) -> list[list[Found]]:
        """For each of these recordings of another corpus, the tracks here that share its audio."""


def _manifests(corpus: Corpus, split: str) -> Iterator[ClipIndex]:
    """The manifests whose names begin with `split`. If there is a `train`, the others of that name are its shards."""
    names = [name for name in corpus.splits_found() if name.startswith(split)]
    return map(corpus.manifest, ["train"] if "train" in names else names)


class _ByDigest(_Recordings):
    """For a corpus without fingerprints. It finds tracks with the same samples, and clips that are the same file."""

    def __init__(self, corpus: Corpus) -> None:
        self._recordings = {
            split: [
                Recording(key, manifest.track_digests(key, rows))
                for manifest in _manifests(corpus, split)
                for key, rows in manifest.tracks()
            ]
            for split in ("train", "valid")
        }
        self._by_digest: dict[str, list[Found]] = defaultdict(list)
        for split, recordings in self._recordings.items():
            for recording in recordings:
                for each in recording.digests:
                    self._by_digest[each].append(Found(recording.key, split, True))

    def recordings(self, split: str) -> Iterator[Recording]:
        return iter(self._recordings[split])

    def find(self, recordings: Sequence[Recording]) -> list[list[Found]]:
        return [[found for digest in each.digests for found in self._by_digest.get(digest, ())] for each in recordings]


class _BySound(_Recordings):
    """For a corpus whose catalog has fingerprints. It also finds re-encoded, quieter and trimmed copies."""

    def __init__(self, catalog: CatalogReader, corpus: Corpus) -> None:
        self._catalog, self._key = catalog, corpus.track_key

    def recordings(self, split: str) -> Iterator[Recording]:
        for track in self._catalog.tracks(split):
            yield Recording(self._key(track), tuple(track.digests), functools.partial(self._catalog.fingerprint, track))

    def find(self, recordings: Sequence[Recording]) -> list[list[Found]]:
        digests = ([digest for digest in each.digests if os.sep not in digest] for each in recordings)
        same = ([track for digest in each for track in self._catalog.with_digest(digest)] for each in digests)
        found = [[Found(self._key(track), track.split, True) for track in tracks] for tracks in same]
        readers = {position: each.fingerprint for position, each in enumerate(recordings) if each.fingerprint}
        loaded = in_threads(lambda read: read(), readers.values(), REMOTE_THREADS)
        prints = {position: each for position, each in zip(readers, loaded) if each}
        for position, matches in zip(prints, self._catalog.find_all(list(prints.values()))):
            found[position] += [Found(self._key(track), track.split, match.second_is_copy) for track, match in matches]
        return found


@contextmanager
def _open_recordings(corpus: Corpus) -> Iterator[_Recordings]:
    with open_catalog(corpus.data) if corpus.is_managed else nullcontext() as catalog:
        yield _BySound(catalog, corpus) if catalog else _ByDigest(corpus)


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
        count = len(self._corpora)
        sizes = [sum(int(each.samples.sum()) for each in _manifests(corpus, "train")) for corpus in self._corpora]
        validation: list[set[str]] = [set() for _ in range(count)]
        copies: list[set[str]] = [set() for _ in range(count)]
        with ExitStack() as stack:
            recordings = [stack.enter_context(_open_recordings(corpus)) for corpus in self._corpora]
            for one, other in itertools.permutations(range(count), 2):
                validation[other] |= _trained_on(recordings[one], "valid", recordings[other])
                if (sizes[one], one) < (sizes[other], other):
                    copies[other] |= _trained_on(recordings[one], "train", recordings[other])
        return [{"validation": sorted(held), "copies": sorted(same - held)} for held, same in zip(validation, copies)]


def _trained_on(source: _Recordings, split: str, target: _Recordings) -> set[str]:
    """The training tracks of `target` that `split` of `source` has too. For validation, a shared excerpt is enough."""
    recordings, keys = source.recordings(split), set()
    while some := list(itertools.islice(recordings, _SEARCHED_AT_ONCE)):
        found = itertools.chain.from_iterable(target.find(some))
        keys |= {each.key for each in found if each.split == "train" and (each.is_copy or split == "valid")}
    return keys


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

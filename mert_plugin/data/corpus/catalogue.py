"""Which recordings a corpus has, in a form that another corpus can be searched for."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mert_plugin.data.corpus.manifest import AnyManifest, track_folder_of
from mert_plugin.data.corpus.splits import REMOTE_THREADS, Corpus
from mert_plugin.data.packs.layout import PackedLayout
from mert_plugin.data.packs.manifest import PackedManifest
from mert_plugin.data.record.reader import RecordReader, open_record
from mert_plugin.errors import UserError
from mert_plugin.runtime.parallel import in_threads
from mert_plugin.storage.text import read_json


class Recording(NamedTuple):
    key: str  # identifies it in its own corpus: see `tracks_of`
    digests: tuple[str, ...]  # any of these identifies it in another corpus
    track: Any = None  # its entry in the corpus's record, if that has fingerprints


class Found(NamedTuple):
    key: str
    split: str
    is_copy: bool  # whether it is a copy of the recording that was looked for, and not only shares material with it


def tracks_of(manifest: AnyManifest) -> Iterator[tuple[str, range]]:
    """The key and the rows of each track.

    The key is the digest of its samples if it is packed, its folder if it is prepared, and else the name of the clip.
    """
    if isinstance(manifest, PackedManifest):
        yield from ((f"{content:016x}", rows) for content, rows in manifest.each_track())
        return
    row = 0
    while row < len(manifest):
        rows, name = manifest.track_rows(row), manifest.name(row)
        yield track_folder_of(name) or name, rows
        row = rows.stop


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
        names = corpus.layout.splits_found()
        training = ["train"] if "train" in names else [name for name in names if name.startswith("train")]
        splits = {"train": training, "valid": [name for name in names if name.startswith("valid")]}
        self._recordings = {
            split: [each for name in parts for each in self._read(corpus.manifest(name))]
            for split, parts in splits.items()
        }
        self._by_digest: dict[str, list[Found]] = defaultdict(list)
        for split, recordings in self._recordings.items():
            for recording in recordings:
                for digest in recording.digests:
                    self._by_digest[digest].append(Found(recording.key, split, True))

    @staticmethod
    def _read(manifest: AnyManifest) -> Iterator[Recording]:
        for key, rows in tracks_of(manifest):
            if isinstance(manifest, PackedManifest):
                yield Recording(key, (key,) if int(key, 16) else ())
                continue
            path = os.path.realpath(manifest.audio(rows.start))
            digests: tuple[str, ...] = (path,)
            if track_folder_of(path):
                with suppress(UserError, KeyError, TypeError):
                    digests = (str(read_json(Path(path).with_name("track.json"))["content"]),)
            yield Recording(key, digests)

    def recordings(self, split: str) -> Iterator[Recording]:
        return iter(self._recordings[split])

    def find(self, recordings: Sequence[Recording], source: Catalogue) -> list[list[Found]]:
        return [[found for digest in each.digests for found in self._by_digest.get(digest, ())] for each in recordings]


class _BySound(Catalogue):
    """For a corpus whose record has fingerprints. It also finds re-encoded, quieter and trimmed copies."""

    def __init__(self, record: RecordReader, is_packed: bool) -> None:
        self._record, self._is_packed = record, is_packed

    def _key(self, track: Any) -> str:
        return str(track.content if self._is_packed else track.place)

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
    with open_record(corpus.layout.data) as record:
        yield _BySound(record, isinstance(corpus.layout, PackedLayout)) if record else _ByDigest(corpus)

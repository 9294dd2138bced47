"""Which recordings a corpus has, by their sound or their digests."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import read_json
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.stores import store_at
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog import DUPLICATE, IN_MANIFESTS, MANIFEST_ORDER, SEGMENT, Catalog, Track
from mert_plugin.data.catalog_header import parse_header, read_published
from mert_plugin.data.corpus import REMOTE_THREADS, Corpus
from mert_plugin.data.layout import PackedLayout
from mert_plugin.data.packed import PackedManifest
from mert_plugin.data.unpacked import AnyManifest, track_folder_of
from mert_plugin.dsp.fingerprints import Fingerprint, Match

# Asking a corpus which recordings it has, by their sound or their digests.


class CatalogReader:
    """Gives only the tracks that are in the manifests. It reads only the parts of the record that a question needs."""

    def __init__(self, record: Catalog) -> None:
        self._record, self._has_rows = record, False

    def tracks(self, split: str) -> Iterator[Track]:
        """In the order of the manifest. For `train` this reads the whole record."""
        self._record.load_validation() if split == "valid" else self._record.load_all()
        return self._record.tracks.each(f"{IN_MANIFESTS} AND split = ?", split)

    def fingerprint(self, track: Track) -> Fingerprint | None:
        """None for audio that is too short or too plain to be recognised."""
        return self._record.sounds.load(track.fingerprint) if track.fingerprint else None

    def find(self, fingerprint: Fingerprint) -> list[tuple[Track, Match]]:
        return self.find_all([fingerprint])[0]

    def find_all(self, prints: Sequence[Fingerprint]) -> list[list[tuple[Track, Match]]]:
        """Searches for several fingerprints in one pass over the index."""
        return [[pair for pair in found if pair[0].is_in_manifests] for found in self._record.matches(prints)]

    def with_digest(self, digest: str) -> list[Track]:
        """The tracks with this digest of their source file or of their samples."""
        by_file = self._record.having("file", digest)
        contents = {digest, *(track.content for track in by_file if track.state == DUPLICATE)}
        tracks = by_file + [track for content in contents for track in self._record.having("content", content)]
        return list({track.id: track for track in tracks if track.is_in_manifests}.values())

    def rows(self, track: Track) -> range:
        """The rows of a track in its split's manifest. The first call reads the whole record."""
        database = self._record.database
        if not self._has_rows:
            self._record.load_all()
            count = f"length(segments) / {SEGMENT.size}"
            end = f"sum({count}) OVER (PARTITION BY split ORDER BY {MANIFEST_ORDER} ROWS UNBOUNDED PRECEDING)"
            database.run("CREATE TABLE ends (id INTEGER PRIMARY KEY, row)")
            database.run(f"INSERT INTO ends SELECT id, {end} FROM tracks WHERE {IN_MANIFESTS}")
            self._has_rows = True
        last = database.value("SELECT row FROM ends WHERE id = ?", track.id)
        return range(last - len(track.segments), last)


@contextmanager
def open_record(corpus: str | Location) -> Iterator[CatalogReader | None]:
    """None if the corpus has no fingerprints: another tool made it, or an older `mert prepare` did."""
    published = read_published(store := store_at(corpus))
    if published.stored is None or published.is_before(3):
        yield None
        return
    header = parse_header(published.stored, store)
    with tempfile.TemporaryDirectory() as scratch, closing(Catalog(store, header, Path(scratch))) as record:
        yield CatalogReader(record)


# Which recordings a corpus has, in a form that another corpus can be searched for.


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

    def __init__(self, record: CatalogReader, is_packed: bool) -> None:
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

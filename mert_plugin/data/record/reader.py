"""Asking a corpus which recordings it has, by their sound or their digests."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from mert_plugin.audio.fingerprint import Fingerprint
from mert_plugin.audio.matching import Match
from mert_plugin.data.record.header import parse_header, read_published
from mert_plugin.data.record.record import Record
from mert_plugin.data.record.tracks import DUPLICATE, IN_MANIFESTS, MANIFEST_ORDER, SEGMENT, Track
from mert_plugin.storage.stores import store_at
from mert_plugin.storage.urls import Location


class RecordReader:
    """Gives only the tracks that are in the manifests. It reads only the parts of the record that a question needs."""

    def __init__(self, record: Record) -> None:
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
def open_record(corpus: str | Location) -> Iterator[RecordReader | None]:
    """None if the corpus has no fingerprints: another tool made it, or an older `mert prepare` did."""
    published = read_published(store := store_at(corpus))
    if published.stored is None or published.is_before(3):
        yield None
        return
    header = parse_header(published.stored, store)
    with tempfile.TemporaryDirectory() as scratch, closing(Record(store, header, Path(scratch))) as record:
        yield RecordReader(record)

"""The catalog of a corpus: its tracks, and every question that is asked about them. All SQL is in this module.

A catalog is stored in parts, each a small SQLite file that is named by its digest. The first has the validation tracks.
The others divide the remaining tracks by a hash of their source file's name. So a change rewrites only a few parts,
and a rank that works on a range of hashes reads only those.

An open catalog is a scratch database, filled from the parts as they are needed, so that millions of tracks cost little
memory. For `mert prepare` it also holds the files of the source, and the tracks that were found in them.
"""

import hashlib
import json
import sqlite3
import struct
import tempfile
import threading
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from mert_plugin.core.files import file_digest
from mert_plugin.core.stores import Store, store_at
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog_files import CatalogFiles, FingerprintIndex, content_number, number_content
from mert_plugin.data.catalog_header import PARTS_FOLDER, Header, parse_header, read_published
from mert_plugin.data.generations import PACKS
from mert_plugin.data.tracks import (
    ARCHIVE,
    DUPLICATE,
    IN_CORPUS,
    IN_SOURCE,
    KNOWN,
    MISSING,
    PRESENT,
    SUITE,
    UNUSABLE,
    IdSet,
    Track,
    segment_name,
    segment_number,
)
from mert_plugin.dsp.fingerprints import Fingerprint, Match, RecordingIndex

PART_TRACKS = 8192  # the parts are divided when they have more, on average
_MOST_PARTS = 1 << 12
_SLOTS = 1 << 16  # source files are spread over these by a hash of their names
_PARALLEL_READS = 8

_SEGMENT = struct.Struct("<II")  # its number in its folder or pack, and its samples
_NAMES = ("source", "unit")
_PLAIN = ("state", "split", "omitted", "copy_of", "file", "content", "codec", "artist", "fingerprint", "is_in_doubt")
_DETAILS = ("left_out", "damage", "silent_segments", "reason", "members", "others", "quality")
COLUMNS = (*_NAMES, *_PLAIN, "slot", "stamp", "cutting", "place", "samples", "segments", "details")
_COLUMNS = ", ".join(COLUMNS)
_INDEXES = ("slot, unit", "source, content", "content", "file", "place")


def _in_state(*states: str) -> str:
    """Without states, any will do."""
    return f"state IN ({', '.join(map(repr, states))})" if states else "1"


_IN_CORPUS = _in_state(*IN_CORPUS)
_IN_MANIFESTS = f"{_IN_CORPUS} AND omitted = ''"
_IN_SPLIT = f"{_IN_MANIFESTS} AND split = ?"
_IN_PACK = f"place > '{PACKS}/' AND place < '{PACKS}0'"
_LISTED = "(SELECT value FROM json_each(?))"  # takes the result of `_json`


def _json(values: Iterable[Any]) -> str:
    """A stamp, a cutting or a list of values, in the form in which SQL takes them."""
    return json.dumps(list(values))


def _blob(name: str) -> bytes:
    """File names need not be Unicode, so SQLite gets them as bytes, which sort as the names do."""
    return name.encode("utf-8", "surrogatepass")


def _name(blob: bytes) -> str:
    return blob.decode("utf-8", "surrogatepass")


def _names_under(folder: str) -> tuple[bytes, bytes]:
    """The bounds between which the names of a folder's files lie."""
    return (b"", b"\xff") if folder == "." else (_blob(f"{folder}/"), _blob(f"{folder}0"))  # "0" follows "/"


def _slot(file: str) -> int:
    return int.from_bytes(hashlib.sha256(_blob(file)).digest()[:2], "big")


def _entry(digest: str) -> int:
    """An entry of the file of digests has this hash in its upper 48 bits, and the number of a part in the others."""
    return int.from_bytes(hashlib.blake2b(digest.encode(), digest_size=6).digest(), "big") << 16


def _segments(place: str, codec: str, segments: bytes) -> list[Any]:
    return [[segment_name(place, number, codec), samples] for number, samples in _SEGMENT.iter_unpack(segments)]


def _row(track: Track) -> tuple[Any, ...]:
    details = {name: value for name in _DETAILS if (value := getattr(track, name))}
    return (
        *(_blob(getattr(track, name)) for name in _NAMES),
        *(getattr(track, name) for name in _PLAIN),
        *(_slot(track.unit), _json(track.stamp), _json(track.cutting), track.place, track.samples),
        b"".join(_SEGMENT.pack(segment_number(name), samples) for name, samples in track.segments),
        json.dumps(details, sort_keys=True) if details else "",
    )


def _track(row: tuple[Any, ...]) -> Track:
    number, source, unit, *plain, _, stamp, cutting, place, _, segments, details = row
    values = dict(zip(_PLAIN, plain), **json.loads(details or "{}"))
    values.update(unit=_name(unit), cutting=json.loads(cutting), is_in_doubt=bool(values["is_in_doubt"]), id=number)
    return Track(_name(source), json.loads(stamp), _segments(place, values["codec"], segments), **values)


class Database:
    """A scratch SQLite database of one process. It needs no locks from the file system, and threads may share it."""

    def __init__(self, path: Path) -> None:
        self.lock = threading.RLock()
        self.connection = sqlite3.connect(
            f"{path.as_uri()}?nolock=1", uri=True, isolation_level=None, check_same_thread=False
        )
        for setting in ("journal_mode = OFF", "synchronous = OFF", "cache_size = -131072", "trusted_schema = OFF"):
            self.run(f"PRAGMA {setting}")
        self.run("BEGIN")  # or SQLite would write to the file after each statement

    def run(self, sql: str, *values: Any) -> sqlite3.Cursor:
        with self.lock:
            return self.connection.execute(sql, values)

    def rows(self, sql: str, *values: Any) -> list[Any]:
        with self.lock:
            return self.connection.execute(sql, values).fetchall()

    def value(self, sql: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        return next(iter(self.rows(sql, *values)), [None])[0]

    def numbers(self, sql: str, *values: Any) -> Sequence[int]:
        with self.lock:
            return array("q", (number for (number,) in self.connection.execute(sql, values)))

    @contextmanager
    def attached(self, path: Path, is_new: bool = False) -> Iterator[None]:
        """Makes another file available as the schema `part`."""
        with self.lock:
            self.run("COMMIT")
            try:
                self.run("ATTACH ? AS part", f"{path.as_uri()}?{'nolock' if is_new else 'immutable'}=1")
                self.run("PRAGMA part.journal_mode = OFF")
                self.run("PRAGMA part.synchronous = OFF")
                yield
                self.run("DETACH part")
            finally:
                self.run("BEGIN")


class _TrackTable:
    """The table may change while a caller goes through the tracks of a query.

    A query chooses its tracks at once, in the order of the manifests, and then gives each as it is when its turn comes.
    """

    def __init__(self, database: Database, table: str) -> None:
        self.database, self._table = database, table
        self._changed: set[tuple[int, bool]] = set()  # the slot of each changed row, and whether it is for validation
        database.run(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY AUTOINCREMENT, {_COLUMNS})")
        self._create_indexes()

    def insert(self, track: Track) -> Track:
        """The track gets a higher id than any before it."""
        return replace(track, id=self._write(track, None))

    def update(self, track: Track, **changes: Any) -> None:
        if (new := replace(track, **changes)) != track:
            self._note_change(track)
            self._write(new, track.id)

    def delete(self, track: Track) -> None:
        self._note_change(track)
        self.database.run(f"DELETE FROM {self._table} WHERE id = ?", track.id)

    def __getitem__(self, number: int) -> Track:
        return self._all("id = ?", number)[0]

    def named(self, source: str, *states: str) -> list[Track]:
        return self._all(f"source = ? AND {_in_state(*states)}", _blob(source))

    def _all(self, condition: str, *values: Any) -> list[Track]:
        """Only for a condition that few rows meet."""
        rows = self.database.rows(f"SELECT id, {_COLUMNS} FROM {self._table} WHERE {condition}", *values)
        return list(map(_track, rows))

    def _first(self, condition: str, *values: Any) -> Track | None:
        return next(iter(self._all(f"{condition} LIMIT 1", *values)), None)

    def _each(self, condition: str, *values: Any, order: str = "+source, content") -> Iterator[Track]:
        """The `+` makes SQLite sort the rows that it finds, where it would otherwise visit all rows in their order."""
        ids = self.database.numbers(f"SELECT id FROM {self._table} WHERE {condition} ORDER BY {order}", *values)
        return (track for number in ids for track in self._all("id = ?", number))

    def _count(self, condition: str, *values: Any) -> int:
        return int(self.database.value(f"SELECT count(*) FROM {self._table} WHERE {condition}", *values))

    def _write(self, track: Track, number: int | None) -> int:
        self._note_change(track)
        sql = f"INSERT OR REPLACE INTO {self._table} VALUES (?{', ?' * len(COLUMNS)})"
        return self.database.run(sql, number, *_row(track)).lastrowid or 0

    def _note_change(self, track: Track) -> None:
        self._changed.add((_slot(track.unit), track.split == "valid"))

    def _create_indexes(self) -> None:
        for number, columns in enumerate(_INDEXES):
            self.database.run(f"CREATE INDEX {self._table}_{number} ON {self._table} ({columns})")


class Catalog(_TrackTable):
    """Lookups by a digest or a place load the parts that they need. All other queries see what has been loaded."""

    def __init__(self, store: Store, header: Header, scratch: Path) -> None:
        """`scratch` is a new local folder."""
        scratch.mkdir(parents=True, exist_ok=True)
        super().__init__(Database(scratch / "catalog.sqlite"), "tracks")
        self.header, self.files, self._scratch = header, CatalogFiles(store, scratch), scratch
        self.fingerprints = FingerprintIndex(self.files, header.fingerprint_data, header.fingerprint_keys)
        self.found, self.source_files = FoundTracks(self.database), SourceFiles(self.database)
        self._unloaded = set(range(len(header.parts)))
        self._digests: np.ndarray | None = None

    def close(self) -> None:
        self.database.connection.close()

    # Looking up a few tracks. Where `states` are given, only tracks in one of them count.

    def with_content(self, content: str, *states: str) -> list[Track]:
        return self._having("content", content, states)

    def with_file_digest(self, digest: str, *states: str) -> list[Track]:
        return self._having("file", digest, states)

    def first_with_file_digest(self, digest: str) -> Track | None:
        """Of the known tracks."""
        return self._first(f"file = ? AND {_in_state(*KNOWN)}", digest)

    def with_digests_of(self, track: Track, *states: str) -> list[Track]:
        """Those with its samples, and then the others that come from a file with its bytes."""
        tracks = self.with_content(track.content, *states) + self.with_file_digest(track.file, *states)
        return list({each.id: each for each in tracks}.values())

    def has_place(self, place: str) -> bool:
        self._load_parts_with(place)
        return self._count("place = ?", place) > 0

    def with_fingerprint(self, content: str) -> Track | None:
        """A track with these samples whose fingerprint has been computed."""
        return self._first("content = ? AND fingerprint IS NOT NULL", content)

    def copies_of(self, track: Track) -> list[Track]:
        return self._all(f"copy_of = ? AND {_IN_CORPUS} AND omitted != 'excluded'", track.content)

    def last_split_of(self, source: str) -> str:
        """The split of the latest track that had this name and a split. Empty if none did."""
        track = self._first("source = ? AND split != '' ORDER BY id DESC", _blob(source))
        return track.split if track else ""

    def has_tracks_of(self, file: str, stamp: list[Any]) -> bool:
        """Whether the corpus has audio from this source file as it is now."""
        self.load_range(file, file)
        same = f"slot = ? AND unit = ? AND stamp = ? AND {_IN_CORPUS}"
        return self._first(same, _slot(file), _blob(file), _json(stamp)) is not None

    def has_tracks_under(self, folder: str) -> bool:
        return self._first(f"source > ? AND source < ? AND {_IN_CORPUS}", *_names_under(folder)) is not None

    def matches(self, prints: Sequence[Fingerprint], own: Sequence[str] = ()) -> list[list[tuple[Track, Match]]]:
        """For each fingerprint, the tracks that share its audio. `own` has a `content` to ignore for each."""

        def tracks(number: int) -> list[Track]:
            return self.with_content(number_content(number))

        def load(number: int) -> Fingerprint | None:
            return next((self.fingerprints.load(each.fingerprint) for each in tracks(number) if each.fingerprint), None)

        threads = 1 if isinstance(self.files.store.location, Path) else _PARALLEL_READS
        found = RecordingIndex(self.fingerprints.search, load, threads).find(prints, list(map(content_number, own)))
        return [[(track, match) for number, match in each for track in tracks(number)] for each in found]

    def _having(self, column: str, value: str, states: Sequence[str]) -> list[Track]:
        if not value:
            return []
        self._load_parts_with(value)
        return self._all(f"{column} = ? AND {_in_state(*states)}", value)

    # Going through many tracks.

    def tracks(self, *states: str) -> Iterator[Track]:
        return self._each(_in_state(*states))

    def ids(self, *states: str) -> Sequence[int]:
        return self.database.numbers(f"SELECT id FROM tracks WHERE {_in_state(*states)}")

    def among(self, ids: Iterable[int], *states: str) -> Iterator[Track]:
        return self._each(f"id IN {_LISTED} AND {_in_state(*states)}", _json(ids))

    def in_split(self, split: str) -> Iterator[Track]:
        return self._each(_IN_SPLIT, split)

    def omitted_as(self, kind: str) -> Iterator[Track]:
        return self._each(f"{_IN_CORPUS} AND omitted = ?", kind)

    def left_out(self) -> Iterator[Track]:
        """The tracks that are kept out of the manifests, and the archives, which may have a reason to give."""
        return self._each(f"{_in_state(DUPLICATE, UNUSABLE, ARCHIVE)} OR omitted != ''")

    def used_in_part(self) -> Iterator[Track]:
        has_gaps = """instr(details, '"damage"') OR instr(details, '"silent_segments"')"""
        return self._each(f"state = '{PRESENT}' AND omitted = '' AND ({has_gaps})")

    def copies(self) -> Iterator[Track]:
        return self._each(f"{_IN_CORPUS} AND copy_of != ''")

    def copies_in_manifests(self) -> Iterator[Track]:
        return self._each(f"{_IN_MANIFESTS} AND copy_of != ''")

    def copies_without_original(self) -> Iterator[Track]:
        original = f"SELECT 1 FROM tracks AS original WHERE content = tracks.copy_of AND {_IN_MANIFESTS}"
        return self._each(f"{_IN_CORPUS} AND copy_of != '' AND NOT EXISTS ({original})")

    def without_fingerprint(self) -> Iterator[Track]:
        return self._each(f"{_IN_CORPUS} AND fingerprint IS NULL")

    def suite_clips_among_the_music(self) -> Iterator[Track]:
        """Those whose very file has given segments."""
        return self._each(f"state = '{SUITE}' AND file IN (SELECT file FROM tracks WHERE samples AND file != '')")

    def in_found_places(self) -> Iterator[Track]:
        return self._each(f"{_IN_CORPUS} AND place IN (SELECT place FROM found)")

    def to_pack(self, packs_to_empty: Collection[str]) -> Sequence[int]:
        """The ids of the tracks that are in no pack or in one of these, in the order of the manifests."""
        condition = f"{_IN_CORPUS} AND (NOT ({_IN_PACK}) OR +place IN {_LISTED})"
        sql = f"SELECT id FROM tracks WHERE {condition} ORDER BY +source, content"
        return self.database.numbers(sql, _json(packs_to_empty))

    def in_order_of_precedence(self, ids: IdSet, last: IdSet) -> Sequence[int]:
        """Those of `ids` that have a fingerprint and are not omitted.

        Validation comes first, then the longest, then the largest file. Those that are in `last` follow all others.
        """
        condition = f"id IN {_LISTED} AND omitted = '' AND fingerprint != ''"
        order = f"id IN {_LISTED}, split != 'valid', samples DESC, json_extract(stamp, '$[0]') DESC, source"
        sql = f"SELECT id FROM tracks WHERE {condition} ORDER BY {order}"
        return self.database.numbers(sql, _json(ids), _json(last))

    # Single columns of many tracks, and totals. These are much quicker than going through the tracks.

    def count(self, *states: str) -> int:
        return self._count(_in_state(*states))

    def count_without_artist(self) -> int:
        return self._count(f"{_IN_MANIFESTS} AND trim(artist) = ''")

    def has_any_in_manifests(self, split: str | None = None) -> bool:
        return (self._first(_IN_MANIFESTS) if split is None else self._first(_IN_SPLIT, split)) is not None

    def longest_segment(self, split: str) -> int:
        """The samples of the longest track's longest segment. 0 for an empty split."""
        track = self._first(f"{_IN_SPLIT} ORDER BY samples DESC", split)
        return max(samples for _, samples in track.segments) if track else 0

    def totals(self) -> tuple[int, int, int]:
        """The tracks, segments and samples in the manifests."""
        sql = f"SELECT count(*), sum(length(segments)), sum(samples) FROM tracks WHERE {_IN_MANIFESTS}"
        ((tracks, size, samples),) = self.database.rows(sql)
        return tracks, size // _SEGMENT.size, samples

    def count_segments(self, split: str) -> int:
        size = self.database.value(f"SELECT sum(length(segments)) FROM tracks WHERE {_IN_SPLIT}", split)
        return (size or 0) // _SEGMENT.size

    def sources_in_manifests(self) -> Iterator[str]:
        return (_name(source) for (source,) in self.database.run(f"SELECT source FROM tracks WHERE {_IN_MANIFESTS}"))

    def splits_in_manifests(self) -> Iterator[tuple[int, str, str, str | None]]:
        """The id, split, source and artist of each track, by id."""
        rows = self.database.run(f"SELECT id, split, source, artist FROM tracks WHERE {_IN_MANIFESTS} ORDER BY id")
        return ((number, split, _name(source), artist) for number, split, source, artist in rows)

    def known_sources(self) -> Iterator[tuple[str, int | None]]:
        """The name of each known track, and the size of its source file."""
        rows = self.database.run(f"SELECT source, json_extract(stamp, '$[0]') FROM tracks WHERE {_in_state(*KNOWN)}")
        return ((_name(source), size) for source, size in rows)

    def manifest_rows(self, split: str) -> Iterator[Any]:
        """The name and the samples of each segment."""
        sql = f"SELECT place, codec, segments FROM tracks WHERE {_IN_SPLIT} ORDER BY source, content"
        return (row for columns in self.database.run(sql, split) for row in _segments(*columns))

    def index_rows(self, split: str) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The pack of each track, and the other fields of its row in the index of a packed split."""
        sql = f"SELECT place, segments, content FROM tracks WHERE {_IN_SPLIT} ORDER BY source, content"
        for place, segments, content in self.database.run(sql, split):
            (first, samples), (_, last) = _SEGMENT.unpack_from(segments), _SEGMENT.unpack_from(segments, -_SEGMENT.size)
            yield place, (first, len(segments) // _SEGMENT.size, samples, last, int(content, 16))

    def packs(self) -> set[str]:
        """The packs that hold segments of any track."""
        return {place for (place,) in self.database.run(f"SELECT DISTINCT place FROM tracks WHERE {_IN_PACK}")}

    def segments_in_use(self) -> dict[str, int]:
        """For each pack, how many of its segments belong to tracks of the corpus."""
        sql = f"SELECT place, sum(length(segments)) FROM tracks WHERE {_IN_CORPUS} AND {_IN_PACK} GROUP BY place"
        return {place: size // _SEGMENT.size for place, size in self.database.run(sql)}

    # Reading and writing the parts.

    def load_validation(self) -> None:
        self._load([0])

    def load_range(self, first_file: str, last_file: str) -> None:
        """Loads the tracks of these two source files, and of all that `source_files` has between them."""
        first, last = (_slot(file) * (len(self.header.parts) - 1) // _SLOTS for file in (first_file, last_file))
        self._load([0, *range(1 + first, 2 + last)])

    def load_all(self) -> None:
        self._load(range(len(self.header.parts)))

    def _load_parts_with(self, digest: str) -> None:
        with self.database.lock:
            if self._unloaded and self.header.digests:
                entries, entry = self._entries(), _entry(digest)
                start, end = np.searchsorted(entries, np.array([entry, entry + _MOST_PARTS + 1], np.uint64))
                self._load(int(each) - entry for each in entries[start:end])
            elif self._unloaded:
                self.load_all()

    def _load(self, parts: Iterable[int]) -> None:
        with self.database.lock:
            if not (wanted := sorted(self._unloaded.intersection(parts))):
                return
            if is_bulk := 4 * len(wanted) > len(self.header.parts) > 8:
                for number in range(len(_INDEXES)):
                    self.database.run(f"DROP INDEX tracks_{number}")
            for number in wanted:
                with self.database.attached(self.files.verified(name := f"{PARTS_FOLDER}/{self.header.parts[number]}")):
                    self.database.run(f"INSERT INTO main.tracks ({_COLUMNS}) SELECT {_COLUMNS} FROM part.tracks")
                self.files.forget(name)
                self._unloaded.remove(number)
            if is_bulk:
                self._create_indexes()

    def _entries(self) -> np.ndarray:
        if self._digests is None:
            self._digests = np.fromfile(self.files.verified(f"{PARTS_FOLDER}/{self.header.digests}"), "<u8")
        return self._digests

    def save(self, settings: Header) -> Header:
        """Writes the parts that have changed, for `files.upload`, and returns `settings` with the files' names."""
        self.load_all()
        count, tracks = max(1, len(self.header.parts) - 1), self.count()
        while count < _MOST_PARTS and tracks > count * PART_TRACKS:
            count *= 2
        parts = list(self.header.parts)
        changed = {0 if is_valid else 1 + slot * count // _SLOTS for slot, is_valid in self._changed}
        if len(parts) != count + 1:
            parts, changed = [""] * (count + 1), set(range(count + 1))
        for number in changed:
            parts[number] = self._write_part(self._in_part(number, count))
        digests = self.header.digests
        if count > 1 and parts != self.header.parts:
            digests = self._write_digests(changed, count)
        data, keys = self.fingerprints.data_files, list(map(list, self.fingerprints.key_files))
        return replace(settings, parts=parts, digests=digests, fingerprint_data=data, fingerprint_keys=keys)

    @staticmethod
    def _in_part(part: int, count: int) -> str:
        if not part:
            return "split = 'valid'"
        return f"slot >= {(part - 1) * _SLOTS // count} AND slot < {part * _SLOTS // count} AND split != 'valid'"

    def _write_part(self, condition: str) -> str:
        with self.database.attached(path := self._scratch / "part", is_new=True):
            self.database.run(f"CREATE TABLE part.tracks ({_COLUMNS})")
            rows = f"SELECT {_COLUMNS} FROM main.tracks WHERE {condition} ORDER BY slot, unit, source, id"
            self.database.run(f"INSERT INTO part.tracks {rows}")
        return self._keep(path, ".sqlite")

    def _write_digests(self, changed: set[int], count: int) -> str:
        entries = [np.zeros(0, np.uint64)]
        if len(changed) <= count:
            old = self._entries()
            entries.append(old[~np.isin(old.astype(np.uint16), list(changed))])
        for part in changed:
            rows = self.database.run(f"SELECT file, content, place FROM tracks WHERE {self._in_part(part, count)}")
            digests = {digest for row in rows for digest in row}
            entries.append(np.array([_entry(digest) + part for digest in digests], np.uint64))
        np.sort(np.concatenate(entries)).astype("<u8").tofile(path := self._scratch / "digests")
        return self._keep(path, ".digests")

    def _keep(self, path: Path, suffix: str) -> str:
        name = file_digest(path) + suffix
        path.replace(self.files.create(f"{PARTS_FOLDER}/{name}"))
        return name


class FoundTracks(_TrackTable):
    """The tracks of the new and changed source files, before they enter the catalog."""

    def __init__(self, database: Database) -> None:
        super().__init__(database, "found")
        database.run("CREATE TABLE found_fingerprints (content PRIMARY KEY, stored)")

    def add(self, track: Track, fingerprint: bytes = b"") -> None:
        self.insert(track)
        if fingerprint:
            self.database.run("INSERT OR IGNORE INTO found_fingerprints VALUES (?, ?)", track.content, fingerprint)

    def fingerprint(self, track: Track) -> bytes | None:
        return self.database.value("SELECT stored FROM found_fingerprints WHERE content = ?", track.content)

    def first_with_segments(self, content: str) -> list[Track]:
        """One track with these samples, or none."""
        return self._all("content = ? AND samples LIMIT 1", content)

    def count_from(self, file: str) -> int:
        return self._count("slot = ? AND unit = ?", _slot(file), _blob(file))

    def those_in_use_first(self) -> Iterator[Track]:
        """All, beginning with those that the corpus has under the same name."""
        same = f"source = found.source AND (content = found.content OR file = found.file) AND {_IN_CORPUS}"
        return self._each("1", order=f"NOT EXISTS (SELECT 1 FROM tracks WHERE {same}), source")

    def unused_places(self) -> Iterator[str]:
        sql = "SELECT place FROM found WHERE place != '' AND place NOT IN (SELECT place FROM tracks)"
        return (place for (place,) in self.database.run(sql))


class SourceFiles:
    """The audio files and archives of a source. Their positions count from 1, in the order of the catalog's parts."""

    _OF_FILE = "tracks.slot = files.slot AND tracks.unit = files.name"
    _IN_RANGE = "position >= ? AND position < ?"

    def __init__(self, database: Database) -> None:
        self._database, self.count = database, 0
        database.run("CREATE TABLE listed (name, slot, stamp, real, is_link)")
        database.run("CREATE TABLE files (position INTEGER PRIMARY KEY, name, slot, stamp)")
        database.run("CREATE TABLE skipped (name PRIMARY KEY, reason)")

    def add(self, files: Iterable[tuple[str, list[Any] | None, str, bool]]) -> None:
        """Each has a name, a stamp if that is known, a path without links if it is local, and whether it is a link."""
        rows = (
            (_blob(name), _slot(name), stamp and _json(stamp), _blob(real), link) for name, stamp, real, link in files
        )
        self._database.connection.executemany("INSERT INTO listed VALUES (?, ?, ?, ?, ?)", rows)

    def skip(self, name: str, reason: str) -> None:
        self._database.run("INSERT OR IGNORE INTO skipped VALUES (?, ?)", _blob(name), _blob(reason))

    def drop_links(self) -> None:
        """A file that has several names is read under the first that is not a link."""
        if not self._database.value("SELECT 1 FROM listed WHERE is_link LIMIT 1"):
            return
        self._database.run("CREATE INDEX listed_by_path ON listed (real, is_link, name)")
        first = "(SELECT name FROM listed WHERE real = link.real ORDER BY is_link, name LIMIT 1)"
        links = f"FROM listed AS link WHERE is_link AND name != {first}"
        self._database.run(f"INSERT OR IGNORE INTO skipped SELECT name, CAST('a link to ' || {first} AS BLOB) {links}")
        self._database.run(f"DELETE FROM listed WHERE rowid IN (SELECT rowid {links})")

    def drop_folder(self, folder: str, reason: str) -> None:
        if self._database.run("DELETE FROM listed WHERE name > ? AND name < ?", *_names_under(folder)).rowcount:
            self.skip(folder, reason)

    def number(self) -> None:
        """Gives the files their positions. After this, none is added or dropped."""
        self._database.run("INSERT INTO files SELECT NULL, name, slot, stamp FROM listed ORDER BY slot, name")
        self._database.run("CREATE INDEX files_by_name ON files (slot, name)")
        self._database.run("DROP TABLE listed")
        self.count = self._database.value("SELECT count(*) FROM files")

    def skipped(self) -> Iterator[tuple[str, str]]:
        """The files and folders that may have held music, each with the reason for leaving it out."""
        rows = self._database.run("SELECT name, reason FROM skipped ORDER BY name")
        return ((_name(name), _name(reason)) for name, reason in rows)

    def at(self, positions: range) -> list[tuple[str, list[Any] | None]]:
        """The name of each file, and its stamp if that is known."""
        sql = f"SELECT name, stamp FROM files WHERE {self._IN_RANGE}"
        rows = self._database.rows(sql, positions.start, positions.stop)
        return [(_name(name), stamp and json.loads(stamp)) for name, stamp in rows]

    def set_stamps(self, positions: range, stamps: Iterable[list[Any]]) -> None:
        sql = "UPDATE files SET stamp = ? WHERE position = ?"
        self._database.connection.executemany(sql, zip(map(_json, stamps), positions))

    def position_of(self, name: str, stamp: list[Any]) -> int:
        """0 if no file has this name and this stamp."""
        sql = "SELECT position FROM files WHERE slot = ? AND name = ? AND stamp = ?"
        return self._database.value(sql, _slot(name), _blob(name), _json(stamp)) or 0

    def new_or_changed(self, positions: range, settings: Header, with_archives: bool) -> Sequence[int]:
        """The positions of the files that the catalog does not have as they are now, cut with these settings."""
        is_stale = (
            "tracks.stamp != files.stamp OR cutting != ? OR is_in_doubt OR codec NOT IN ('', ?) "
            f"OR (? AND artist IS NULL AND samples) OR (? AND state = '{ARCHIVE}')"
        )
        any_is_stale = f"SELECT max({is_stale}) FROM tracks WHERE {self._OF_FILE} AND {_in_state(*IN_SOURCE)}"
        sql = f"SELECT position FROM files WHERE {self._IN_RANGE} AND ({any_is_stale}) IS NOT 0"
        wanted = _json(astuple(settings.cutting)), settings.codec, settings.group_by == "artist", with_archives
        return self._database.numbers(sql, positions.start, positions.stop, *wanted)

    def segments_outside(self, places: Collection[str], positions: range) -> Iterator[tuple[int, list[Any]]]:
        """The position of the file, and the segments, of each of these files' tracks that lies in another place."""
        sql = (
            f"SELECT position, place, codec, segments FROM files CROSS JOIN tracks ON {self._OF_FILE} "
            f"WHERE {self._IN_RANGE} AND {_in_state(*IN_SOURCE)} AND samples AND place NOT IN {_LISTED}"
        )
        rows = self._database.run(sql, positions.start, positions.stop, _json(places))
        return ((position, _segments(*columns)) for position, *columns in rows)

    def unseen_tracks(self, changed: IdSet) -> IdSet:
        """The catalog's tracks whose source file is missing, or has one of the `changed` positions."""
        is_same = f"SELECT 1 FROM files WHERE {self._OF_FILE} AND position NOT IN {_LISTED}"
        is_unseen = f"state = '{MISSING}' OR ({_in_state(*IN_SOURCE)} AND NOT EXISTS ({is_same}))"
        return IdSet(self._database.numbers(f"SELECT id FROM tracks WHERE {is_unseen}", _json(changed)))


class CatalogReader:
    """Gives only the tracks that are in the manifests. It reads only the parts of the catalog that a question needs."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def tracks(self, split: str) -> Iterator[Track]:
        """In the order of the manifest. For `train` this reads the whole catalog."""
        self._catalog.load_validation() if split == "valid" else self._catalog.load_all()
        return self._catalog.in_split(split)

    def fingerprint(self, track: Track) -> Fingerprint | None:
        """None for audio that is too short or too plain to be recognised."""
        return self._catalog.fingerprints.load(track.fingerprint) if track.fingerprint else None

    def find_all(self, prints: Sequence[Fingerprint]) -> list[list[tuple[Track, Match]]]:
        """Searches for several fingerprints in one pass over the index."""
        return [[pair for pair in found if pair[0].is_in_manifests] for found in self._catalog.matches(prints)]

    def with_digest(self, digest: str) -> list[Track]:
        """The tracks with this digest of their source file or of their samples."""
        by_file = self._catalog.with_file_digest(digest)
        contents = {digest, *(track.content for track in by_file if track.state == DUPLICATE)}
        tracks = by_file + [track for content in contents for track in self._catalog.with_content(content)]
        return list({track.id: track for track in tracks if track.is_in_manifests}.values())


@contextmanager
def open_catalog(corpus: str | Location) -> Iterator[CatalogReader | None]:
    """None if the corpus has no fingerprints: another tool made it, or an older `mert prepare` did."""
    published = read_published(store := store_at(corpus))
    if published.stored is None or published.is_before(3):
        yield None
        return
    header = parse_header(published.stored, store)
    with tempfile.TemporaryDirectory() as scratch, closing(Catalog(store, header, Path(scratch))) as catalog:
        yield CatalogReader(catalog)

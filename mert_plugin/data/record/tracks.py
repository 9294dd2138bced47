"""One track of a corpus, and a table of tracks in SQLite."""

import hashlib
import json
import sqlite3
import struct
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mert_plugin.config.options.task import SAMPLE_RATE_HZ

CODEC_SUFFIXES = {"flac": ".flac", "pcm": ".wav"}  # both hold the same 16-bit samples
SLOTS = 1 << 16  # source files are spread over these by a hash of their names

# The states of a track. With the first four, its source file was there at the last `mert prepare`.
PRESENT = "present"
DUPLICATE = "duplicate"  # has exactly the samples of a present track, and shares its segments
UNUSABLE = "unusable"  # gives no segments
ARCHIVE = "archive"  # stands for an archive itself, and shows that all its members were read
MISSING = "missing"  # its source is gone, and it stays in the manifests
REPLACED = "replaced"  # no longer used, though its segments are still there
FORMER = "former"  # only its name, digests, fingerprint and split are remembered
SUITE = "suite"  # a clip of a suite that --exclude has named

# SQL conditions.
IN_SOURCE = f"state IN ('{PRESENT}', '{DUPLICATE}', '{UNUSABLE}', '{ARCHIVE}')"
IN_CORPUS = f"state IN ('{PRESENT}', '{MISSING}')"
IN_MANIFESTS = f"{IN_CORPUS} AND omitted = ''"
MANIFEST_ORDER = "source, content"

SEGMENT = struct.Struct("<II")  # its number in its folder or pack, and its samples
_NAMES = ("source", "unit")
_PLAIN = ("state", "split", "omitted", "copy_of", "file", "content", "codec", "artist", "fingerprint", "is_in_doubt")
_DETAILS = ("left_out", "damage", "silent_segments", "reason", "members", "others", "quality")
COLUMNS = (*_NAMES, *_PLAIN, "slot", "stamp", "cutting", "place", "samples", "segments", "details")


@dataclass(frozen=True)
class Track:
    source: str  # relative to SOURCE; a member of an archive is ARCHIVE/MEMBER
    stamp: list[Any]  # size and times of the source file, which tell when to read it again
    segments: list[Any] = field(default_factory=list)  # PLACE/NUMBER.SUFFIX and the samples of each
    silent_segments: int = 0
    content: str = ""  # digest of the samples of its segments
    left_out: str | None = None  # why it gives no segments
    file: str = ""  # digest of the source's bytes
    cutting: list[float] = field(default_factory=list)
    damage: str = ""
    unit: str = ""  # the source file: the archive for a member, and otherwise the same as `source`
    codec: str = ""
    artist: str | None = None  # None: the tags have not been read
    is_in_doubt: bool = False  # the next run reads it again
    fingerprint: str | None = None  # FILE:OFFSET:LENGTH; empty if the audio has none; None if not yet computed
    members: int = 0  # of an archive: how many of its members have a row
    others: dict[str, int] = field(default_factory=dict)  # of an archive: members that are not audio, by suffix
    quality: list[int] = field(default_factory=list)  # of its source file; empty before format 4
    state: str = PRESENT
    split: str = ""
    omitted: str = ""  # keeps a usable track out of the manifests: "copy", "excluded", "conflict" or "group"
    reason: str = ""  # the same in words
    copy_of: str = ""  # `content` of the track that is the same recording
    id: int = field(default=0, compare=False)  # its row in an open table

    @property
    def place(self) -> str:
        """The folder or the pack that holds its segments."""
        return self.segments[0][0].rpartition("/")[0] if self.segments else ""

    @property
    def samples(self) -> int:
        return sum(samples for _, samples in self.segments)

    @property
    def seconds(self) -> float:
        return self.samples / SAMPLE_RATE_HZ

    @property
    def is_in_manifests(self) -> bool:
        return self.state in (PRESENT, MISSING) and not self.omitted

    @property
    def digests(self) -> list[str]:
        """The digests that tell this track from other music."""
        return [each for each in (self.content if self.segments else "", self.file) if each]


def is_pack(place: str) -> bool:
    return place.endswith(".zip")


def to_blob(name: str) -> bytes:
    """File names need not be Unicode, so SQLite gets them as bytes, which sort as the names do."""
    return name.encode("utf-8", "surrogatepass")


def names_under(folder: str) -> tuple[bytes, bytes]:
    """The bounds between which the stored names of a folder's files lie."""
    return to_blob(f"{folder}/"), to_blob(f"{folder}0")  # "0" follows "/"


def from_blob(name: bytes) -> str:
    return name.decode("utf-8", "surrogatepass")


def slot_of(unit: str) -> int:
    return int.from_bytes(hashlib.sha256(to_blob(unit)).digest()[:2], "big")


def to_text(numbers: list[Any]) -> str:
    """A stamp or a cutting, in the form in which SQL compares them."""
    return json.dumps(numbers)


def segment_name(place: str, number: int, codec: str) -> str:
    return f"{place}/{number:05d}{CODEC_SUFFIXES[codec]}"


def segment_number(name: str) -> int:
    return int(name.rpartition("/")[2].partition(".")[0])


def segment_rows(place: str, codec: str, segments: bytes) -> list[Any]:
    """The name and the samples of each segment, from the columns of a track."""
    return [[segment_name(place, number, codec), samples] for number, samples in SEGMENT.iter_unpack(segments)]


def _row(track: Track) -> tuple[Any, ...]:
    details = {name: value for name in _DETAILS if (value := getattr(track, name))}
    return (
        *(to_blob(getattr(track, name)) for name in _NAMES),
        *(getattr(track, name) for name in _PLAIN),
        *(slot_of(track.unit), to_text(track.stamp), to_text(track.cutting), track.place, track.samples),
        b"".join(SEGMENT.pack(segment_number(name), samples) for name, samples in track.segments),
        json.dumps(details, sort_keys=True) if details else "",
    )


def _track(row: tuple[Any, ...]) -> Track:
    number, source, unit, *plain, _, stamp, cutting, place, _, segments, details = row
    values = dict(zip(_PLAIN, plain), **json.loads(details or "{}"))
    values.update(unit=from_blob(unit), cutting=json.loads(cutting), is_in_doubt=bool(values["is_in_doubt"]), id=number)
    return Track(from_blob(source), json.loads(stamp), segment_rows(place, values["codec"], segments), **values)


class Database:
    """A scratch SQLite database of one process. It needs no locks from the file system, and threads may share it."""

    def __init__(self, path: Path) -> None:
        self.lock = threading.RLock()
        self.connection = sqlite3.connect(
            f"{path.as_uri()}?nolock=1", uri=True, isolation_level=None, check_same_thread=False
        )
        for setting in ("journal_mode = OFF", "synchronous = OFF", "cache_size = -131072"):
            self.run(f"PRAGMA {setting}")
        self.run("PRAGMA trusted_schema = OFF")
        self.run("BEGIN")  # or SQLite would write to the file after each statement

    def run(self, sql: str, *values: Any) -> sqlite3.Cursor:
        with self.lock:
            return self.connection.execute(sql, values)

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

    def value(self, sql: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        with self.lock:
            return next(iter(self.connection.execute(sql, values).fetchall()), [None])[0]


class TrackTable:
    """Conditions and orders are SQL, with `?` for each of the values."""

    INDEXES = ("slot, unit", MANIFEST_ORDER, "content", "file", "place")

    def __init__(self, database: Database, name: str) -> None:
        self.database, self.name = database, name
        self.changed: set[tuple[int, bool]] = set()  # the slot of each changed row, and whether it is for validation
        self._columns = f"SELECT rowid, {', '.join(COLUMNS)} FROM {name}"
        database.run(f"CREATE TABLE {name} (id INTEGER PRIMARY KEY AUTOINCREMENT, {', '.join(COLUMNS)})")
        self.create_indexes()

    def create_indexes(self) -> None:
        for number, columns in enumerate(self.INDEXES):
            self.database.run(f"CREATE INDEX {self.name}_{number} ON {self.name} ({columns})")

    def drop_indexes(self) -> None:
        for number in range(len(self.INDEXES)):
            self.database.run(f"DROP INDEX {self.name}_{number}")

    def all(self, condition: str, *values: Any) -> list[Track]:
        """Only for a condition that few rows meet."""
        with self.database.lock:
            return list(map(_track, self.database.run(f"{self._columns} WHERE {condition}", *values).fetchall()))

    def first(self, condition: str, *values: Any) -> Track | None:
        return next(iter(self.all(f"{condition} LIMIT 1", *values)), None)

    def each(self, condition: str, *values: Any, order: str = f"+{MANIFEST_ORDER}") -> Iterator[Track]:
        """One track at a time, as it is when its turn comes. The table may change meanwhile.

        The `+` makes SQLite sort the rows that it finds, where it would otherwise visit all rows in their order.
        """
        with self.database.lock:
            rows = self.database.run(f"SELECT id FROM {self.name} WHERE {condition} ORDER BY {order}", *values)
            numbers = array("q", (number for (number,) in rows))
        return (track for number in numbers for track in self.all("id = ?", number))

    def count(self, condition: str, *values: Any) -> int:
        return int(self.database.value(f"SELECT count(*) FROM {self.name} WHERE {condition}", *values))

    def insert(self, track: Track) -> Track:
        return replace(track, id=self._write(track, None))

    def update(self, track: Track, **changes: Any) -> Track:
        if (new := replace(track, **changes)) != track:
            self._note_change(track)
            self._write(new, track.id)
        return new

    def delete(self, track: Track) -> None:
        self._note_change(track)
        self.database.run(f"DELETE FROM {self.name} WHERE id = ?", track.id)

    def _write(self, track: Track, number: int | None) -> int:
        self._note_change(track)
        sql = f"INSERT OR REPLACE INTO {self.name} VALUES (?{', ?' * len(COLUMNS)})"
        return self.database.run(sql, number, *_row(track)).lastrowid or 0

    def _note_change(self, track: Track) -> None:
        self.changed.add((slot_of(track.unit), track.split == "valid"))

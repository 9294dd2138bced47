"""The catalog of a corpus: its tracks and their fingerprints."""

import hashlib
import json
import shutil
import sqlite3
import struct
import tempfile
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import file_digest, whole_file
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.stores import Store, store_at
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog_header import FINGERPRINTS_FOLDER, PARTS_FOLDER, Header, parse_header, read_published
from mert_plugin.dsp.fingerprints import MOST_PER_KEY, Fingerprint, Match, RecordingIndex

# The files of a record. They never change, so they need no locks and may lie in any store.


class CatalogFiles:
    """New files, and copies of remote ones, lie in `scratch`."""

    def __init__(self, store: Store, scratch: Path) -> None:
        self.store, self._scratch, self._new = store, scratch, set[str]()

    def damaged(self, name: str) -> UserError:
        return UserError(
            f"{self.store.location / name} is missing or damaged. If another `mert prepare` has just changed the "
            "corpus, run this command again. Otherwise restore the file from a copy."
        )

    def _path(self, name: str) -> Path:
        (self._scratch / name).parent.mkdir(parents=True, exist_ok=True)
        return self._scratch / name

    def create(self, name: str) -> Path:
        """Where to write a new file. It reaches the store with `upload`."""
        self._new.add(name)
        return self._path(name)

    def local(self, name: str) -> Path:
        if (path := self._path(name)).exists():
            return path
        try:
            if isinstance(folder := self.store.location, Path):
                return (folder / name).resolve(strict=True)
            with self.store.open(name) as source, whole_file(path, sync=False) as copy:
                shutil.copyfileobj(source, copy, 1 << 24)
        except FileNotFoundError:
            raise self.damaged(name) from None
        return path

    def forget(self, name: str) -> None:
        """Frees the space of a copy."""
        if name not in self._new:
            self._path(name).unlink(missing_ok=True)

    def read(self, name: str, start: int, length: int) -> bytes:
        try:
            with open(self._scratch / name, "rb") as file:
                file.seek(start)
                return file.read(length)
        except FileNotFoundError:
            pass
        try:
            return self.store.read(name, start, length)
        except (FileNotFoundError, EOFError):
            raise self.damaged(name) from None

    def upload(self, names: set[str]) -> None:
        for name in sorted(names & self._new):
            self.store.write(name, self._scratch / name)


# One track of a corpus, and a table of tracks in SQLite.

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


# The fingerprints of a corpus, and an index of their keys, in files that never change.
# A data file holds fingerprints one after the other. A key file holds (key, track) pairs in sorted order, and then the
# first key of each block of pairs, so a search reads only the blocks that its keys fall into.

_BLOCK_PAIRS = 256
_PAIR_BYTES = 16
_MOST_PAIRS = 1 << 22  # in one key file, which is sorted in memory
_MOST_DATA_BYTES = 1 << 30
_MOST_BLOCKS_READ = 2048  # in one request
_PARALLEL_INDEX_READS = 16


def content_number(content: str) -> int:
    """A track's `content`, which has 16 hexadecimal digits, as the number that the key files hold."""
    return int.from_bytes(bytes.fromhex(content), "big", signed=True)


def number_content(number: int) -> str:
    return number.to_bytes(8, "big", signed=True).hex()


class SoundIndex:
    def __init__(self, files: CatalogFiles, data_files: Sequence[str], key_files: Sequence[tuple[str, int]]) -> None:
        self._files = files
        self.data_files, self.key_files = list(data_files), [(name, pairs) for name, pairs in key_files]
        self._open: Path | None = None  # the data file that new fingerprints are added to
        self._unsorted, self._first_keys = bytearray(), dict[str, np.ndarray]()

    def load(self, pointer: str) -> Fingerprint:
        name, offset, length = pointer.split(":")
        path = f"{FINGERPRINTS_FOLDER}/{name}"
        try:
            return Fingerprint.from_bytes(self._files.read(path, int(offset), int(length)))
        except ValueError:
            raise self._files.damaged(path) from None

    def add(self, content: str, stored: bytes, keys: Sequence[int]) -> str:
        """Returns what `load` takes. `search` finds the track only after `flush`."""
        if self._open is None or self._open.stat().st_size > _MOST_DATA_BYTES:
            self.data_files.append(f"{len(self.data_files):05d}-{hashlib.sha256(stored).hexdigest()[:12]}.data")
            self._open = self._files.create(f"{FINGERPRINTS_FOLDER}/{self.data_files[-1]}")
        with open(self._open, "ab") as file:
            offset = file.tell()
            file.write(stored)
        self._unsorted += np.column_stack([keys, np.full(len(keys), content_number(content))]).astype("<i8").tobytes()
        if len(self._unsorted) > _MOST_PAIRS * _PAIR_BYTES:
            self.flush()
        return f"{self.data_files[-1]}:{offset}:{len(stored)}"

    def flush(self) -> None:
        """Writes a key file. Files of about its size are merged into it, so small additions leave few files."""
        if not self._unsorted:
            return
        pairs, self._unsorted = np.frombuffer(self._unsorted, "<i8").reshape(-1, 2), bytearray()
        while self.key_files and (count := self.key_files[-1][1]) <= min(2 * len(pairs), _MOST_PAIRS - len(pairs)):
            pairs = np.concatenate([self._pairs(self.key_files.pop()[0], 0, count), pairs])
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        content = pairs.tobytes() + pairs[::_BLOCK_PAIRS, 0].tobytes()
        name = f"{hashlib.sha256(content).hexdigest()[:20]}.keys"
        self._files.create(f"{FINGERPRINTS_FOLDER}/{name}").write_bytes(content)
        self.key_files.append((name, len(pairs)))

    def search(self, queries: Sequence[Sequence[int]]) -> list[list[int]]:
        """For each list of keys, the `content_number` of a track for each stored pair that has one of the keys."""
        keys = np.concatenate([np.zeros(0, np.int64), *(np.asarray(query, np.int64) for query in queries)])
        order = np.argsort(keys)
        keys, owners = keys[order], np.repeat(np.arange(len(queries)), list(map(len, queries)))[order]
        found: list[list[int]] = [[] for _ in queries]
        for name, count in self.key_files if len(keys) else ():
            for pairs in self._blocks_with(keys, name, count):
                low, high = np.searchsorted(keys, pairs[0, 0]), np.searchsorted(keys, pairs[-1, 0], "right")
                stored = np.ascontiguousarray(pairs[:, 0])
                starts = np.searchsorted(stored, keys[low:high])
                ends = np.minimum(np.searchsorted(stored, keys[low:high], "right"), starts + MOST_PER_KEY)
                hits = np.flatnonzero(ends > starts)
                for owner, start, end in zip(owners[low + hits].tolist(), starts[hits].tolist(), ends[hits].tolist()):
                    found[owner] += pairs[start:end, 1].tolist()
        return found

    def _pairs(self, name: str, first: int, count: int) -> np.ndarray:
        content = self._files.read(f"{FINGERPRINTS_FOLDER}/{name}", first * _PAIR_BYTES, count * _PAIR_BYTES)
        return np.frombuffer(content, "<i8").reshape(-1, 2)

    def _blocks_with(self, keys: np.ndarray, name: str, count: int) -> Iterator[np.ndarray]:
        path, total = f"{FINGERPRINTS_FOLDER}/{name}", -(-count // _BLOCK_PAIRS)
        if name not in self._first_keys:
            self._first_keys[name] = np.frombuffer(self._files.read(path, count * _PAIR_BYTES, 8 * total), "<i8")
        # The pairs of a key may begin in the block before the first one that starts with it.
        before = np.searchsorted(self._first_keys[name], keys, "left") - 1
        last = np.searchsorted(self._first_keys[name], keys, "right") - 1
        blocks = np.unique(np.concatenate([before, np.minimum(before + 1, last)]).clip(0))
        if 8 * len(blocks) > total:  # then it is quicker to fetch the file once and read it through
            self._files.local(path)
            spans = [(block, _MOST_BLOCKS_READ) for block in range(0, total, _MOST_BLOCKS_READ)]
        else:
            spans = [(block, 1) for block in blocks.tolist()]

        def read(span: tuple[int, int]) -> np.ndarray:
            first = span[0] * _BLOCK_PAIRS
            return self._pairs(name, first, min(span[1] * _BLOCK_PAIRS, count - first))

        return in_threads(read, spans, _PARALLEL_INDEX_READS if spans[0][1] == 1 else 1, ahead=2)


# An open record: a scratch database, filled from the record's parts as they are needed.
# Each part is a small SQLite file that is named by its digest. The first has the validation tracks. The others divide
# the remaining tracks by a hash of their source file's name. So a change rewrites only a few parts, and a rank that
# works on a range of hashes reads only those.

PART_TRACKS = 8192  # the parts are divided when they have more, on average
_MOST_PARTS = 1 << 12
_PART_BITS = np.uint64(16)  # an entry of the file of digests is a hash of the digest, and then the number of its part
_PARALLEL_READS = 8


def _entry(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest(), "big") << int(_PART_BITS)


class Catalog:
    def __init__(self, store: Store, header: Header, scratch: Path) -> None:
        """`scratch` is a new local folder."""
        scratch.mkdir(parents=True, exist_ok=True)
        self.header, self.files, self._scratch = header, CatalogFiles(store, scratch), scratch
        self.database = Database(scratch / "record.sqlite")
        self.tracks = TrackTable(self.database, "tracks")
        self.sounds = SoundIndex(self.files, header.fingerprint_data, header.fingerprint_keys)
        self._unloaded = set(range(len(header.parts)))
        self._digests: np.ndarray | None = None

    def close(self) -> None:
        self.database.connection.close()

    def load_validation(self) -> None:
        self._load([0])

    def load_slots(self, first: int, last: int) -> None:
        count = len(self.header.parts) - 1
        self._load([0, *range(1 + first * count // SLOTS, 2 + last * count // SLOTS)])

    def load_all(self) -> None:
        self._load(range(len(self.header.parts)))

    def _load(self, parts: Iterable[int]) -> None:
        with self.database.lock:
            if not (wanted := sorted(self._unloaded.intersection(parts))):
                return
            if is_bulk := 4 * len(wanted) > len(self.header.parts) > 8:
                self.tracks.drop_indexes()
            columns = ", ".join(COLUMNS)
            for number in wanted:
                name = f"{PARTS_FOLDER}/{self.header.parts[number]}"
                if file_digest(path := self.files.local(name)) != Path(name).stem:
                    raise self.files.damaged(name)
                with self.database.attached(path):
                    self.database.run(f"INSERT INTO main.tracks ({columns}) SELECT {columns} FROM part.tracks")
                self.files.forget(name)
                self._unloaded.remove(number)
            if is_bulk:
                self.tracks.create_indexes()

    def _entries(self) -> np.ndarray:
        if self._digests is None:
            name = f"{PARTS_FOLDER}/{self.header.digests}"
            if file_digest(path := self.files.local(name)) != Path(name).stem:
                raise self.files.damaged(name)
            self._digests = np.fromfile(path, "<u8")
        return self._digests

    def having(self, column: str, value: str) -> list[Track]:
        """The tracks with this `file`, `content` or `place`, from whichever part."""
        with self.database.lock:
            if self._unloaded and self.header.digests:
                entries, entry = self._entries(), _entry(value)
                start, end = np.searchsorted(entries, np.array([entry, entry + _MOST_PARTS + 1], np.uint64))
                self._load(int(each) - entry for each in entries[start:end])
            elif self._unloaded:
                self.load_all()
            return self.tracks.all(f"{column} = ?", value) if value else []

    def matches(self, prints: Sequence[Fingerprint], own: Sequence[str] = ()) -> list[list[tuple[Track, Match]]]:
        """For each fingerprint, the tracks that share its audio. `own` has a `content` to ignore for each."""

        def tracks(number: int) -> list[Track]:
            return self.having("content", number_content(number))

        def load(number: int) -> Fingerprint | None:
            return next((self.sounds.load(track.fingerprint) for track in tracks(number) if track.fingerprint), None)

        threads = 1 if isinstance(self.files.store.location, Path) else _PARALLEL_READS
        found = RecordingIndex(self.sounds.search, load, threads).find(prints, list(map(content_number, own)))
        return [[(track, match) for number, match in each for track in tracks(number)] for each in found]

    def save(self, settings: Header) -> Header:
        """Writes the parts that have changed, for `files.upload`, and returns `settings` with the files' names."""
        self.load_all()
        count = max(1, len(self.header.parts) - 1)
        while count < _MOST_PARTS and self.tracks.count("1") > count * PART_TRACKS:
            count *= 2
        parts = list(self.header.parts)
        changed = {0 if is_valid else 1 + slot * count // SLOTS for slot, is_valid in self.tracks.changed}
        if len(parts) != count + 1:
            parts, changed = [""] * (count + 1), set(range(count + 1))
        for number in changed:
            parts[number] = self._write_part(self._condition(number, count))
        digests = self.header.digests
        if count > 1 and parts != self.header.parts:
            digests = self._write_digests(changed, count)
        keys = [list(each) for each in self.sounds.key_files]
        data = self.sounds.data_files
        return replace(settings, parts=parts, digests=digests, fingerprint_data=data, fingerprint_keys=keys)

    @staticmethod
    def _condition(part: int, count: int) -> str:
        if not part:
            return "split = 'valid'"
        return f"slot >= {(part - 1) * SLOTS // count} AND slot < {part * SLOTS // count} AND split != 'valid'"

    def _keep(self, path: Path, suffix: str) -> str:
        name = file_digest(path) + suffix
        path.replace(self.files.create(f"{PARTS_FOLDER}/{name}"))
        return name

    def _write_part(self, condition: str) -> str:
        columns = ", ".join(COLUMNS)
        with self.database.attached(path := self._scratch / "part", is_new=True):
            self.database.run(f"CREATE TABLE part.tracks ({columns})")
            rows = f"SELECT {columns} FROM main.tracks WHERE {condition} ORDER BY slot, unit, source, id"
            self.database.run(f"INSERT INTO part.tracks {rows}")
        return self._keep(path, ".sqlite")

    def _write_digests(self, changed: set[int], count: int) -> str:
        entries = [np.zeros(0, np.uint64)]
        if len(changed) <= count:
            old = self._entries()
            entries.append(old[~np.isin(old.astype(np.uint16), list(changed))])
        for part in changed:
            rows = self.database.run(f"SELECT file, content, place FROM tracks WHERE {self._condition(part, count)}")
            entries.append(
                np.array([_entry(text) + part for text in {text for row in rows for text in row}], np.uint64)
            )
        np.sort(np.concatenate(entries)).astype("<u8").tofile(path := self._scratch / "digests")
        return self._keep(path, ".digests")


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

"""The published states of a corpus, so that a run keeps reading the one that it started on. This imports no NumPy.

Every file of a packed corpus is immutable. A change writes new files, and then creates `generations/N.json` with the
next number, which succeeds for only one writer. Readers take the highest number. That needs neither rename nor locks.
An unpacked corpus has fixed names, so `mert prepare` keeps the files that it replaces, and a `Snapshot` finds them.
"""

import hashlib
import json
import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import locked
from mert_plugin.core.stores import Outage, StorageError, Store, store_at
from mert_plugin.core.urls import Location

logger = logging.getLogger(__name__)

PACKED_FORMAT = 1
GENERATIONS, PACKS, LABELS, INDEXES, FILES = "generations", "packs", "labels", "indexes", "files"
RECORD = "corpus.json"  # marks a corpus that `mert prepare` made
VERSIONS = ".versions"  # holds the files that a newer corpus has replaced
LOCKS = ".locks"
LEASE_SECONDS = 3600
_PARTING_SECONDS = 2  # that a run waits to give up its lease, which would end anyway
_GENERATION = re.compile(rf"{GENERATIONS}/(\d{{8}})\.json")
_PLAIN_NAME = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")


class Pack(NamedTuple):
    id: str  # random, so that no two packs ever share one
    size: int
    segments: int
    table_start: int  # of its segment table, in bytes
    table_size: int

    @property
    def file(self) -> str:
        return f"{PACKS}/{self.id}.zip"


@dataclass(frozen=True)
class PackedSplit:
    index: str  # the file that lists its tracks
    tracks: int
    clips: int
    samples: int


@dataclass(frozen=True)
class PackedLabels:
    """The labels of one teacher. Every pack of the generation has a file of them."""

    identity: str
    sets: list[str]  # names, in the order of the columns
    hop_samples: int
    dtype: str = "<u2"  # or "<u4", for a codebook of more than 65,536 codes

    def count(self, samples: int) -> int:
        """The labels that a segment has in each set."""
        return -(-samples // self.hop_samples)

    def first_row(self, number: int, samples_before: int) -> int:
        """Where the labels of a pack's segment start in the file. At most one unused row lies between two segments."""
        return samples_before // self.hop_samples + number

    def file(self, pack: Pack) -> str:
        key = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:16]
        return f"{LABELS}/{key}/{pack.id}.npy"


@dataclass(frozen=True)
class Generation:
    """One published state of a packed corpus."""

    number: int = 0  # 0 is the state before the first
    sample_rate: int = 24_000
    packs: list[Pack] = field(default_factory=list)
    splits: dict[str, PackedSplit] = field(default_factory=dict)  # `train` and `valid`
    shards: int = 0  # `train_K_N` is every Nth row of `train`, from row K
    teachers: dict[str, PackedLabels] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # the stored name of `dict.LABEL.txt` and `teachers/NAME/FILE`
    record: dict[str, Any] = field(default_factory=dict)  # belongs to `mert prepare`
    id: str = ""  # random, and set by `publish`

    @property
    def file(self) -> str:
        return f"{GENERATIONS}/{self.number:08d}.json"

    def stored_names(self) -> set[str]:
        """All files that training on this generation may read."""
        labels = {teacher.file(pack) for teacher in self.teachers.values() for pack in self.packs}
        indexes = {split.index for split in self.splits.values()}
        return {self.file, *(pack.file for pack in self.packs), *labels, *indexes, *self.files.values()}


def generation_numbers(store: Store) -> list[int]:
    matches = (_GENERATION.fullmatch(entry.name) for entry in store.list(GENERATIONS))
    return sorted(int(match[1]) for match in matches if match)


def read_generation(store: Store, number: int | None = None) -> Generation | None:
    """The newest generation, or the one with `number`. None if `store` holds no packed corpus."""
    if not (number := number or max(generation_numbers(store), default=0)):
        return None
    name = Generation(number).file
    try:
        stored = json.loads(store.read(name))
        if stored.pop("format") > PACKED_FORMAT:
            raise UserError(f"{store.location / name} has a format newer than this release's. Upgrade mert_plugin.")
        stored["packs"] = [Pack(pack[0], *map(int, pack[1:])) for pack in stored["packs"]]
        stored["splits"] = {key: PackedSplit(**split) for key, split in stored["splits"].items()}
        stored["teachers"] = {key: PackedLabels(**teacher) for key, teacher in stored["teachers"].items()}
        generation = Generation(**stored)
        indexes = (split.index for split in generation.splits.values())
        names = [*generation.files, *generation.files.values(), *indexes, *(pack.id for pack in generation.packs)]
        if generation.number != number or not all(map(_PLAIN_NAME.fullmatch, [generation.id, *names])):
            raise ValueError
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UserError(f"{store.location / name} is damaged. Restore it from a copy.") from None
    return generation


def publish(store: Store, generation: Generation) -> Generation | None:
    """Make `generation` the successor of the one whose `number` it carries. None if another writer was first.

    All files that it names must be in the store by now.
    """
    if max(generation_numbers(store), default=0) != generation.number:
        return None
    published = replace(generation, number=generation.number + 1, id=uuid.uuid4().hex)
    content = json.dumps({"format": PACKED_FORMAT, **asdict(published)}, separators=(",", ":"))
    return published if store.create(published.file, content.encode()) else None


def store_file(store: Store, content: bytes | Path, folder: str = FILES, suffix: str = "") -> str:
    """Store a small file under the digest of its content, and return its name in the store."""
    content = content.read_bytes() if isinstance(content, Path) else content
    name = f"{folder}/{hashlib.sha256(content).hexdigest()[:32]}{suffix}"
    if store.stat(name) is None:
        store.write(name, content)
    return name


def read_stored_file(store: Store, name: str) -> bytes:
    """The content of a file from `store_file`, checked against its name."""
    try:
        content = store.read(name)
    except FileNotFoundError:
        raise UserError(f"{store.location / name} is missing. Copy the whole corpus again.") from None
    if hashlib.sha256(content).hexdigest()[:32] != Path(name).stem:
        raise UserError(f"{store.location / name} is damaged. Restore it from a copy.")
    return content


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns


class Snapshot:
    """The manifests, labels and dictionaries of an unpacked corpus at one moment."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self._stamps: dict[str, tuple[int, int]] = {}
        while (data / LOCKS).is_dir():  # until two looks agree
            names = [name for name in os.listdir(data) if name.startswith(("train", "valid", "dict.", "labels."))]
            earlier, self._stamps = self._stamps, {name: stamp for name in names if (stamp := _stamp(data / name))}
            if earlier == self._stamps:
                break

    def __call__(self, path: Path) -> Path:
        """The file that now holds what `path` held at that moment."""
        if path.parent != self._data or path.name not in self._stamps:
            return path
        for place in (path, *(folder / path.name for folder in self._data.glob(f"{VERSIONS}/*"))):
            if _stamp(place) == self._stamps[path.name]:
                return place
        raise UserError(f"{path} has changed while this run was reading it. Start the same command again.")


@contextmanager
def reading(data: Location) -> Iterator[None]:
    """Tells `mert prepare` to delete nothing meanwhile. A corpus that is read-only to us cannot be told."""
    name = f"{LOCKS}/reader-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        if not isinstance(data, Path):
            stack.enter_context(_lease(store_at(data), name))
        elif (data / LOCKS).is_dir():
            with suppress(OSError):
                stack.enter_context(locked(data / name))
                stack.callback((data / name).unlink, missing_ok=True)
        yield


@contextmanager
def _lease(store: Store, name: str) -> Iterator[None]:
    """A store has no locks. So a reader keeps a file there, which says until when it counts."""
    has_ended = threading.Event()

    def renew() -> None:
        store.write(name, b"%d" % (time.time() + LEASE_SECONDS))

    def keep() -> None:
        while not has_ended.wait(LEASE_SECONDS / 12):
            with suppress(StorageError):
                renew()
        with suppress(StorageError):
            store.delete(name)

    try:
        renew()
    except Outage:
        raise
    except StorageError:
        logger.warning("This run may not write to %s, so `mert prepare --prune` cannot see it.", store.location / LOCKS)
    else:
        (keeper := threading.Thread(target=keep, daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            keeper.join(_PARTING_SECONDS)
        return
    yield


def has_readers(data: Location) -> bool:
    """Removes the marks of runs that were killed."""
    if not isinstance(data, Path):
        for lease in list((store := store_at(data)).list(LOCKS)):
            with suppress(FileNotFoundError):
                if (until := store.read(lease.name)).isdigit() and int(until) > time.time():
                    return True
                store.delete(lease.name)
        return False
    for mark in data.glob(f"{LOCKS}/reader-*"):
        try:
            with locked(mark, wait=False):
                mark.unlink(missing_ok=True)
        except (BlockingIOError, PermissionError):
            return True
    return False

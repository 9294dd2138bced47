"""The place of the corpus that `mert prepare` writes, local or remote, and this run's scratch space."""

import fcntl
import filecmp
import itertools
import logging
import os
import re
import shutil
import sqlite3
import tempfile
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from mert_plugin.config.task import teacher_name
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import (
    locked,
    partial_name,
    read_json,
    remove_partials,
    sync_disk,
    whole_file,
    write_json,
    writing_to,
)
from mert_plugin.core.stores import store_at
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog_header import Published, read_published
from mert_plugin.data.generations import LOCKS, VERSIONS, Generation, has_readers, read_stored_file
from mert_plugin.data.layout import UNFINISHED
from mert_plugin.data.provenance import LABELS_RECORD, TEACHERS_FOLDER
from mert_plugin.teachers import CORPUS_TEACHERS

logger = logging.getLogger(__name__)

CUTS_FOLDER = ".cuts"  # finished work that has not been published yet
_SCRATCH_PREFIX = "mert_prepare-"
_ABANDONED_SECONDS = 60  # a scratch folder that is younger may not have its lock yet
_CURRENT = ".current"
WRITTEN_NOTE = "written.json"  # in a teacher's folder; says which label files of an unpacked corpus it has written
_TEACHER_FILE = re.compile(rf"{TEACHERS_FOLDER}/\w+/\w[\w.-]*")


class Destination:
    """At a URL there are no locks. There, of two writers that began from the same state, only one can publish."""

    def __init__(self, location: Location, scratch: Path) -> None:
        self.location, self.store = location, store_at(location)
        self._scratch, self._numbers = scratch, itertools.count()
        self.folder = location if isinstance(location, Path) else None
        self.teachers_home = self.folder or self.new_scratch()  # holds `teachers/`

    def new_scratch(self) -> Path:
        (folder := self._scratch / str(next(self._numbers))).mkdir()
        return folder

    def lock(self, name: str) -> AbstractContextManager[None]:
        return locked(lock_file(self.folder, name)) if self.folder else nullcontext()

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keeps other writers out, and first ends the transaction that a killed one began."""
        with self.lock("corpus"):
            if self.folder:
                _settle(self.folder)
            yield

    def published(self) -> Published:
        """Writes nothing to a folder that is not a corpus yet."""
        with self.holding() if self.folder and (self.folder / LOCKS).is_dir() else nullcontext():
            return read_published(self.store)

    @contextmanager
    def working(self, rank: int) -> Iterator[Path]:
        """Holds a rank's lock, and gives an empty folder from which files can be renamed into a local corpus."""
        with self.lock(f"audio-{rank}"):
            work = self.folder / CUTS_FOLDER / f"work-{rank}" if self.folder else self.new_scratch()
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir(parents=True)
            try:
                with writing_to(self.folder or work):
                    yield work
            finally:
                shutil.rmtree(work, ignore_errors=True)

    def overtaken(self) -> UserError:
        return UserError(
            f"Another `mert prepare` has changed {self.location} meanwhile. Run this one again; its work is kept."
        )

    def names_in(self, *folders: str) -> set[str]:
        return {entry.name for folder in folders for entry in self.store.list(folder)}

    def remove(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            self.store.delete(name)

    def may_delete_audio(self) -> bool:
        if is_read := has_readers(self.location):
            logger.warning("A run is reading %s, so no audio is deleted. Give --prune after it.", self.location)
        return not is_read

    # A teacher works in a local folder, under `teachers_home`.

    def teachers(self) -> list[str]:
        home = self.teachers_home
        names = dict.fromkeys([*CORPUS_TEACHERS, *map(teacher_name, written_identities(home))])
        return [name for name in names if (home / TEACHERS_FOLDER / name).is_dir()]

    def teacher_files(self, teacher: str) -> dict[str, Path]:
        """By their names in the corpus."""
        paths = sorted((self.teachers_home / TEACHERS_FOLDER / teacher).glob("[!.]*"))
        own = (path for path in paths if path.is_file() and path.name != WRITTEN_NOTE)
        return {f"{TEACHERS_FOLDER}/{teacher}/{path.name}": path for path in own}

    def fetch_teachers(self, generation: Generation | None, requested: Collection[str]) -> None:
        """Brings their files home. One whose folder was removed is fitted anew only if it is `requested`."""
        packed = generation.files if generation else {}
        remote = self.names_in(TEACHERS_FOLDER) if self.folder is None else set()
        for name in filter(_TEACHER_FILE.fullmatch, {*packed, *remote}):
            is_wanted = name in remote or name.split("/")[1] not in requested
            if is_wanted and not (path := self.teachers_home / name).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with whole_file(path) as file:
                    file.write(self.store.read(name) if name in remote else read_stored_file(self.store, packed[name]))

    def share_teacher(self, teacher: str) -> bool:
        """At a URL, several ranks may each have fitted it. Returns whether ours was first, or else takes theirs."""
        is_ours = True
        for name, path in self.teacher_files(teacher).items() if self.folder is None else ():
            if path.suffix == ".json":  # says where a model lies, and may change
                self.store.write(name, path)
            elif not self.store.create(name, path.read_bytes()):
                path.write_bytes(self.store.read(name))
                is_ours = False
        return is_ours


def written_identities(data: Path) -> dict[str, str]:
    """The identity of the teacher of each label set that `mert prepare` has written as text."""
    return dict(read_json(data / LABELS_RECORD).get("teachers", {})) if (data / LABELS_RECORD).is_file() else {}


def lock_file(data: Path, name: str) -> Path:
    (data / LOCKS).mkdir(parents=True, exist_ok=True)
    return data / LOCKS / name


@contextmanager
def open_destination(location: Location) -> Iterator[Destination]:
    _remove_abandoned_scratch()
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX) as scratch, locked(Path(scratch, "lock")):
        try:
            yield Destination(location, Path(scratch))
        except sqlite3.OperationalError as error:
            if "disk" not in str(error):  # it is full, or gives I/O errors
                raise
            raise UserError(
                f"Cannot write scratch files in {tempfile.gettempdir()}: {error}. Set TMPDIR to a local folder with "
                "free space, and run the same command again; finished work is kept."
            ) from None


def _remove_abandoned_scratch() -> None:
    """A run that is killed leaves its scratch folder, which may hold gigabytes."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError):
            stat = folder.lstat()
            if stat.st_uid == os.getuid() and folder.is_dir() and time.time() - stat.st_mtime > _ABANDONED_SECONDS:
                with open(folder / "lock") as lock:  # where locks do not work, this fails and the folder stays
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


class Transaction:
    """Replaces files at the top of a local corpus, all at one moment. Only while `holding` the corpus.

    Write the new files into `staged`, and name those to go in `removed`. Each name first becomes a link through
    `.current`, which leads to the old files. One rename turns `.current` to the new ones. Then the links give way to
    plain files again. So a kill at any point leaves one corpus or the other.
    """

    def __init__(self, data: Path) -> None:
        self._data, self.staged = data, data / VERSIONS / f"new-{uuid.uuid4().hex}"
        self.removed: set[str] = set()
        self.staged.mkdir(parents=True)

    def differs(self, name: str) -> bool:
        old, new = self._data / name, self.staged / name
        return not (old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False))

    def commit(self) -> None:
        data = self._data
        for name in [name for name in os.listdir(self.staged) if not self.differs(name)]:
            (self.staged / name).unlink()  # indexes and running jobs go by the time of the last change
        if names := sorted({*os.listdir(self.staged), *self.removed}):
            sync_disk(data)  # segments, codes and these files reach the disk before anything leads to them
            old = data / VERSIONS / f"old-{uuid.uuid4().hex}"
            old.mkdir()
            try:
                os.link(lock_file(data, "corpus"), old / ".links-work")
                for name in (name for name in names if (data / name).is_file()):
                    os.link((data / name).resolve(), old / name)
                _link(data / _CURRENT, old.relative_to(data))
            except OSError:  # a file system without links. There, readers refuse the corpus until this is complete.
                write_json(data / UNFINISHED, {"staged": self.staged.name, "removed": sorted(self.removed)})
            else:
                for name in names:
                    _link(data / name, Path(_CURRENT, name))
                _link(data / _CURRENT, self.staged.relative_to(data))
        _settle(data)


def _link(path: Path, target: Path) -> None:
    os.symlink(target, partial := partial_name(path))
    os.replace(partial, path)


def _settle(data: Path) -> None:
    if (data / _CURRENT).exists():  # a copy of the corpus may have made a folder of it
        for path in [path for path in data.iterdir() if path.is_symlink() and path.readlink().parts[0] == _CURRENT]:
            if path.exists():
                os.link(path.resolve(), partial := partial_name(path))
                os.replace(partial, path)
            else:
                path.unlink()
        (os.unlink if (data / _CURRENT).is_symlink() else shutil.rmtree)(data / _CURRENT)
    if (data / UNFINISHED).is_file():
        journal = read_json(data / UNFINISHED)
        for file in list((data / VERSIONS / journal["staged"]).iterdir()):
            os.replace(file, data / file.name)
        for name in journal["removed"]:
            (data / name).unlink(missing_ok=True)
        (data / UNFINISHED).unlink()
    remove_partials(data)
    for version in list(data.glob(f"{VERSIONS}/*")):
        if version.name.startswith("new-") or not has_readers(data):
            shutil.rmtree(version)

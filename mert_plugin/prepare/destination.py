"""The place of the corpus that `mert prepare` writes, local or remote, and this run's scratch space."""

import fcntl
import itertools
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from mert_plugin.data.corpus.versions import LOCKS, has_readers
from mert_plugin.data.record.header import Published, read_published
from mert_plugin.errors import UserError
from mert_plugin.prepare.transaction import holding, lock_file
from mert_plugin.storage.locks import locked
from mert_plugin.storage.stores import store_at
from mert_plugin.storage.urls import Location
from mert_plugin.storage.writes import writing_to

CUTS_FOLDER = ".cuts"  # finished work that has not been published yet
_SCRATCH_PREFIX = "mert_prepare-"
_ABANDONED_SECONDS = 60  # a scratch folder that is younger may not have its lock yet


class Destination:
    """At a URL there are no locks. There, of two writers that began from the same state, only one can publish."""

    def __init__(self, location: Location, scratch: Path) -> None:
        self.location, self.store, self._scratch, self._numbers = (
            location,
            store_at(location),
            scratch,
            itertools.count(),
        )
        self.folder = location if isinstance(location, Path) else None
        self.teachers_home = self.folder or self.new_scratch()  # holds `teachers/`

    def new_scratch(self) -> Path:
        (folder := self._scratch / str(next(self._numbers))).mkdir()
        return folder

    def lock(self, name: str) -> AbstractContextManager[None]:
        return locked(lock_file(self.folder, name)) if self.folder else nullcontext()

    def holding(self) -> AbstractContextManager[None]:
        return holding(self.folder) if self.folder else nullcontext()

    def has_readers(self) -> bool:
        return has_readers(self.location)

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

"""Replacing the files at the top of a corpus, all at one moment.

Each name first becomes a link through `.current`, which leads to the old files. One rename turns `.current` to the new
ones. Then the links give way to plain files again. So a kill at any point leaves one corpus or the other.
"""

import filecmp
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mert_plugin.data.corpus.layout import UNFINISHED
from mert_plugin.data.corpus.versions import LOCKS, VERSIONS, has_readers
from mert_plugin.storage.locks import locked
from mert_plugin.storage.text import read_json
from mert_plugin.storage.writes import partial_name, remove_partials, sync_disk, write_json

_CURRENT = ".current"


def lock_file(data: Path, name: str) -> Path:
    (data / LOCKS).mkdir(parents=True, exist_ok=True)
    return data / LOCKS / name


@contextmanager
def holding(data: Path) -> Iterator[None]:
    """Keeps other writers out, and first ends what a killed one began."""
    with locked(lock_file(data, "corpus")):
        _settle(data)
        yield


class Transaction:
    """Write new files into `staged`, and name those to go in `removed`. Only while `holding` the corpus."""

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

"""How a run keeps reading the corpus that it started on, while `mert prepare` publishes a newer one."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mert_plugin.errors import UserError
from mert_plugin.storage.locks import locked
from mert_plugin.storage.stores import Outage, StorageError, Store, store_at
from mert_plugin.storage.urls import Location

logger = logging.getLogger(__name__)

RECORD = "corpus.json"  # marks a corpus that `mert prepare` made
VERSIONS = ".versions"  # holds the files that a newer corpus has replaced
LOCKS = ".locks"
LEASE_SECONDS = 3600
_PARTING_SECONDS = 2  # that a run waits to give up its lease, which would end anyway


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns


class Snapshot:
    """The manifests, labels and dictionaries of a corpus at one moment."""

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

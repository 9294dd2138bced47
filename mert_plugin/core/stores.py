"""One way to read and write files in a local folder or at a URL.

A new kind of store is one class in `remote_stores.BACKENDS`.
"""

import functools
import io
import itertools
import logging
import os
import random
import re
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import IO, Any, NamedTuple, TypeVar

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import PARTIAL_SUFFIX, partial_name, whole_file
from mert_plugin.core.urls import Location, Url, location

logger = logging.getLogger(__name__)


# What every store does, and the retries that all remote stores share.

T = TypeVar("T")

PATIENCE_VARIABLE = "MERT_STORAGE_PATIENCE"
PATIENCE_SECONDS = 120.0
_FIRST_CONTACT_SECONDS = 10.0  # a server that has never answered is more often a wrong address than an outage
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.05, 8.0
_LEAST_ATTEMPTS = 5
_BUFFER_BYTES = 1 << 20
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD")
_jitter = random.SystemRandom()  # leaves the seeded generators alone, and differs between forked workers


class StorageError(UserError):
    """A store refused a request, or does not hold what it should. It says nothing about the audio."""


class Outage(StorageError):
    """A store kept failing for as long as it was retried."""


class Entry(NamedTuple):
    name: str  # relative to the store, with forward slashes
    size: int
    version: str  # changes when the content does: an ETag, or the time of the last change


class Store(ABC):
    """A folder of files. Reading a missing file raises `FileNotFoundError`, and reading past its end `EOFError`."""

    location: Location

    @abstractmethod
    def list(self, folder: str = "") -> Iterator[Entry]:
        """Every file under `folder`, at any depth. A missing folder is empty."""

    @abstractmethod
    def stat(self, name: str) -> Entry | None:
        """None if there is no such file."""

    @abstractmethod
    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """Exactly `length` bytes from `start`, or all the rest. Nothing else is fetched."""

    @abstractmethod
    def open(self, name: str) -> IO[bytes]:
        """A seekable file for reading."""

    @abstractmethod
    def write(self, name: str, content: bytes | Path) -> None:
        """Store these bytes, or a copy of this local file. Readers see all of it or none."""

    @abstractmethod
    def create(self, name: str, content: bytes) -> bool:
        """Write a file unless it exists. Returns whether it now holds `content`, which should be unique to a writer."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""


class RemoteStore(Store):
    """A backend implements the methods whose names end in `_once`, and this class retries them with back-off.

    They raise `FileNotFoundError` for a missing file, and `PermissionError` where trying again cannot help. Any other
    exception is retried.
    """

    location: Url

    def __init__(self, url: Url) -> None:
        self.location, self._has_answered = url, False
        self._clients: dict[int, Any] = {}
        self._connecting: dict[int, threading.Lock] = {}  # by process, since a fork may inherit a held lock

    @staticmethod
    def is_configured() -> bool:
        """Whether variables say how to reach this kind of store, so that even a dry run may look into it."""
        return False

    @abstractmethod
    def connect(self) -> Any:
        """A new client, which threads may share."""

    @abstractmethod
    def list_once(self, folder: str, page: Any) -> tuple[list[Entry], Any]:
        """One page of the listing, and the token of the next. The token is None before the first and after the last."""

    @abstractmethod
    def stat_once(self, name: str) -> Entry: ...

    @abstractmethod
    def read_once(self, name: str, start: int, length: int | None) -> bytes: ...

    @abstractmethod
    def write_once(self, name: str, content: bytes | Path, only_if_absent: bool) -> None:
        """Raises `FileExistsError` if `only_if_absent` stops the write."""

    @abstractmethod
    def delete_once(self, name: str) -> None: ...

    @property
    def client(self) -> Any:
        """This process's client. A parent's is kept but never used, since closing it would end the parent's calls."""
        if (process := os.getpid()) not in self._clients:
            with self._connecting.setdefault(process, threading.Lock()):
                if process not in self._clients:
                    self._clients[process] = self.connect()
        return self._clients[process]

    def list(self, folder: str = "") -> Iterator[Entry]:
        page = None
        while True:
            entries, page = self._retried("list", folder, self.list_once, page)
            yield from entries
            if page is None:
                return

    def stat(self, name: str) -> Entry | None:
        try:
            return self._retried("read", name, self.stat_once)
        except FileNotFoundError:
            return None

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        return b"" if length == 0 else self._retried("read", name, self._read_exactly, start, length)

    def _read_exactly(self, name: str, start: int, length: int | None) -> bytes:
        content = self.read_once(name, start, length)
        if length is None or len(content) == length:
            return content
        if (size := self.stat_once(name).size) < start + length:
            raise EOFError(f"{self.location / name} ends at byte {size}, before byte {start + length}")
        raise OSError(f"the answer had {len(content)} bytes, not {length}")

    def open(self, name: str) -> IO[bytes]:
        return io.BufferedReader(
            _RangedFile(self, name, self._retried("read", name, self.stat_once).size), _BUFFER_BYTES
        )

    def write(self, name: str, content: bytes | Path) -> None:
        self._retried("write", name, self.write_once, content, False)

    def create(self, name: str, content: bytes) -> bool:
        if self.stat(name) is None:  # some servers ignore the condition on a write
            try:
                self._retried("write", name, self.write_once, content, True)
            except FileExistsError:  # another writer's file; or ours, if the answer to an earlier attempt was lost
                logger.debug("%s exists already.", self.location / name)
        return self.read(name) == content

    def delete(self, name: str) -> None:
        try:
            self._retried("delete", name, self.delete_once)
        except FileNotFoundError:
            return

    def _retried(self, verb: str, name: str, request: Callable[..., T], *arguments: Any) -> T:
        seconds = 0.0  # of patience spent. A slow attempt, such as an upload, must leave enough for several more.
        for attempt in itertools.count(1):
            began = time.monotonic()
            try:
                result = request(name, *arguments)
            except (FileNotFoundError, FileExistsError, EOFError, UserError):
                self._has_answered = True
                raise
            except PermissionError as error:
                raise StorageError(f"Cannot {verb} {self.location / name}: {_reason(error)}.") from None
            except Exception as error:
                patience = _patience() if self._has_answered else min(_patience(), _FIRST_CONTACT_SECONDS)
                if (seconds := seconds + min(time.monotonic() - began, patience / _LEAST_ATTEMPTS)) >= patience:
                    raise Outage(
                        f"Cannot {verb} {self.location / name}: {attempt} attempts failed, the last "
                        f"with: {_reason(error)}. Check the server and the network, then run the same command again."
                    ) from None
                longest = min(_LONGEST_WAIT_SECONDS, _FIRST_WAIT_SECONDS * 2 ** min(attempt - 1, 16))
                time.sleep(wait := min(longest * _jitter.uniform(0.5, 1), patience - seconds))
                seconds += wait
            else:
                self._has_answered = True
                return result
        raise AssertionError


def missing_extra(url: Url, needs: str) -> UserError:
    return UserError(f'Reading {url} needs {needs}. In the project\'s folder, run: pip install ".[remote]"')


def _patience() -> float:
    text = os.environ.get(PATIENCE_VARIABLE) or str(PATIENCE_SECONDS)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise UserError(f"The variable {PATIENCE_VARIABLE}={text} must be a number of seconds.")
    return float(text)


def _reason(error: Exception) -> str:
    """The error's text, without the query of a signed URL or the value of a variable that may hold a key."""
    text = re.sub(r"\?\S+", "", str(error) or type(error).__name__)
    for name, value in os.environ.items():
        if len(value) >= 6 and _SECRET_VARIABLE.search(name):
            text = text.replace(value, f"${name}")
    return text.rstrip(". ")


class _RangedFile(io.RawIOBase):
    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store, self._name, self._size, self._position = store, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(f"Cannot seek to before the start of {self._store.location / self._name}.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._next(self._size)

    def _next(self, most: int) -> bytes:
        content = self._store.read(self._name, self._position, max(0, min(most, self._size - self._position)))
        self._position += len(content)
        return content


# A store in a local folder.


class LocalStore(Store):
    """Other faults of the disk are raised as the `OSError` that they are."""

    location: Path

    def __init__(self, folder: Path) -> None:
        self.location = folder

    def list(self, folder: str = "") -> Iterator[Entry]:
        for parent, folders, files in os.walk(self.location / folder):
            folders.sort()
            relative = Path(parent).relative_to(self.location)
            whole = (file for file in sorted(files) if not (file.startswith(".") and file.endswith(PARTIAL_SUFFIX)))
            yield from filter(None, (self.stat((relative / file).as_posix()) for file in whole))

    def stat(self, name: str) -> Entry | None:
        try:
            found = os.stat(self.location / name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Entry(name, found.st_size, str(found.st_mtime_ns)) if S_ISREG(found.st_mode) else None

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        with open(os.path.join(self.location, name), "rb") as file:
            file.seek(start)
            content = file.read(length)
        if length is not None and len(content) < length:
            raise EOFError(f"{self.location / name} ends before byte {start + length}")
        return content

    def open(self, name: str) -> IO[bytes]:
        return open(self.location / name, "rb")

    def write(self, name: str, content: bytes | Path) -> None:
        (self.location / name).parent.mkdir(parents=True, exist_ok=True)
        with whole_file(self.location / name) as file:
            if isinstance(content, Path):
                with open(content, "rb") as source:
                    shutil.copyfileobj(source, file)
            else:
                file.write(content)

    def create(self, name: str, content: bytes) -> bool:
        path = self.location / name
        partial = partial_name(path)
        self.write(str(partial), content)
        try:
            with suppress(FileExistsError):
                os.link(partial, path)
        except OSError:  # a file system without links, such as a mounted bucket
            if not path.exists():
                os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        return path.read_bytes() == content

    def delete(self, name: str) -> None:
        (self.location / name).unlink(missing_ok=True)


@functools.lru_cache(maxsize=64)
def _remote(url: Location) -> Store:
    from mert_plugin.core.remote_stores import BACKENDS, FsspecStore  # they derive from the classes above

    assert not isinstance(url, Path)
    return BACKENDS.get(url.scheme, FsspecStore)(url)


def store_at(folder: str | Location) -> Store:
    """The store for a folder. It may be shared by threads, and goes on working after a fork."""
    where = location(folder)
    return LocalStore(where) if isinstance(where, Path) else _remote(where)

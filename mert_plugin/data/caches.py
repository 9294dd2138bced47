"""What the readers of a corpus keep on the local disk: parsed text files, and ranges of remote files."""

import fcntl
import hashlib
import logging
import os
import random
import shutil
import struct
import tempfile
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import cache_folder, digest, locked, partial_name
from mert_plugin.core.stores import Store

logger = logging.getLogger(__name__)

_INDEX_VERSION = 2
BLOCK_BYTES = 16 << 10
_WAYS = 16  # slots in which one block may lie
_ENTRY = struct.Struct("<10sHI")  # of a slot: the block's key, its length, and a checksum of key and content
_EMPTY = bytes(_ENTRY.size)
_FREE_BYTES = 2 << 30  # the cache stops growing at this much free disk, which checkpoints and logs may need
_choice = random.SystemRandom()


def mapped(path: Path, dtype: type) -> np.ndarray:
    """A flat binary file as a read-only array. It is a plain view, which slices faster than `np.memmap`."""
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


def _homes(source: Path) -> list[Path]:
    """Where an index may lie: beside the source or, for a read-only corpus, in a cache or temporary folder."""
    shared = (cache_folder(), Path(tempfile.gettempdir(), f"mert_plugin-{os.getuid()}"))
    return [source.parent / ".index" / source.name, *(root / f"{source.name}-{digest(str(source))}" for root in shared)]


def cached_index(source: Path, depends_on: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` has filled for the present content of `source`: once, however many ranks ask."""
    try:
        stat = source.stat()
    except OSError as error:
        raise UserError(f"Cannot read {source}: {error.strerror}.") from None
    key = digest(_INDEX_VERSION, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, depends_on)
    homes = _homes(source)
    for home in homes:
        if os.path.isdir(home / key):
            return home / key
    for home in homes:
        try:
            home.mkdir(parents=True, exist_ok=True)
            with locked(home / "lock"):
                _build(home, key, build)
            return home / key
        except OSError as error:
            reason = error.strerror
    raise UserError(f"Cannot write an index of {source} ({reason}). Set XDG_CACHE_HOME to a folder with free space.")


def _build(home: Path, key: str, build: Callable[[Path], None]) -> None:
    if (home / key).is_dir():
        return
    partial = partial_name(home / key)
    partial.mkdir()
    try:
        build(partial)
        for file in partial.iterdir():
            with open(file, "rb") as written:
                os.fsync(written.fileno())
        with suppress(OSError):  # without locks, another rank may have been first
            partial.rename(home / key)
        os.stat(home / key)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for stale in home.iterdir():
        if stale.is_dir() and key not in stale.name:
            shutil.rmtree(stale, ignore_errors=True)


class BlockCache:
    """A disk cache for ranges of immutable remote files, which all processes of a node share.

    It is one sparse file of a fixed size, so it never outgrows its limit and is as quick when full as when empty. A
    block may lie in one of a few slots that follow from its key. Writes take no locks: each slot has a checksum, so one
    that was half written, by a race or by a kill, is only a miss.
    """

    def __init__(self, folder: Path, limit_bytes: int, name: str = "blocks") -> None:
        self._sets = max(1, (limit_bytes - BLOCK_BYTES) // (_WAYS * (BLOCK_BYTES + _ENTRY.size)))
        self._blocks_start = -(-self._sets * _WAYS * _ENTRY.size // BLOCK_BYTES) * BLOCK_BYTES
        self.path, self._has_warned = folder / f"mert-{name}-{self._sets}.cache", False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise UserError(f"Cannot keep a cache in {folder}: {error.strerror}. Choose another folder.") from None
        weakref.finalize(self, os.close, self._file)
        with suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_SH)  # says that it is in use
        for other in folder.glob(f"mert-{name}-[0-9]*.cache"):  # made for another limit
            with suppress(OSError), open(other, "r+b") as file:
                if other != self.path:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    other.unlink()

    def _entries(self, key: bytes) -> tuple[int, list[bytes]]:
        """The first of the slots in which `key` may lie, and the entries of them all."""
        first, size = int.from_bytes(key, "little") % self._sets * _WAYS, _ENTRY.size
        content = os.pread(self._file, _WAYS * size, first * size).ljust(_WAYS * size, b"\0")
        return first, [content[start : start + size] for start in range(0, len(content), size)]

    def get(self, key: bytes) -> bytes | None:
        with suppress(OSError):
            first, entries = self._entries(key)
            for slot, entry in enumerate(entries, first):
                if entry.startswith(key):
                    _, length, checksum = _ENTRY.unpack(entry)
                    block = os.pread(self._file, length, self._blocks_start + slot * BLOCK_BYTES)
                    if zlib.crc32(block, zlib.crc32(key)) == checksum:
                        return block
        return None

    def put(self, key: bytes, block: bytes) -> None:
        """With a global shuffle no block is more likely to be read again, so a random one makes room."""
        try:
            first, entries = self._entries(key)
            ways = [way for way, entry in enumerate(entries) if entry.startswith(key)]
            if not ways and self._may_grow():
                ways = [way for way, entry in enumerate(entries) if entry == _EMPTY]
            if ways := ways or [way for way, entry in enumerate(entries) if entry != _EMPTY]:
                slot, checksum = first + _choice.choice(ways), zlib.crc32(block, zlib.crc32(key))
                os.pwrite(self._file, block, self._blocks_start + slot * BLOCK_BYTES)
                os.pwrite(self._file, _ENTRY.pack(key, len(block), checksum), slot * _ENTRY.size)
        except OSError as error:
            self._warn(error.strerror or "it cannot be written")

    def _may_grow(self) -> bool:
        disk = os.fstatvfs(self._file)
        if is_full := disk.f_bavail * disk.f_frsize < min(_FREE_BYTES, disk.f_blocks * disk.f_frsize // 10):
            self._warn("its disk is nearly full")
        return not is_full

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            logger.warning("The cache %s has stopped growing: %s. Training goes on.", self.path, reason)
        self._has_warned = True


class CachedStore:
    """Ranged reads through a cache. A read costs at most one request, for the blocks that are missing."""

    def __init__(self, store: Store, cache: BlockCache, sizes: dict[str, int]) -> None:
        """`sizes` has the lengths of files, where they are known. That saves requests for a file's last block."""
        self.location, self._store, self._cache, self._sizes = store.location, store, cache, sizes

    def read(self, name: str, start: int, length: int) -> bytes:
        if not length:
            return b""
        first, file = start // BLOCK_BYTES, str(self.location / name).encode()
        numbers = range(first, (start + length - 1) // BLOCK_BYTES + 1)
        keys = [hashlib.blake2b(b"%d %s" % (number, file), digest_size=10).digest() for number in numbers]
        blocks = [self._cache.get(key) or b"" for key in keys]
        if missing := [index for index, block in enumerate(blocks) if not block]:
            content = self._fetch(name, numbers[missing[0]] * BLOCK_BYTES, (numbers[missing[-1]] + 1) * BLOCK_BYTES)
            for index in missing:
                offset = (index - missing[0]) * BLOCK_BYTES
                if block := content[offset : offset + BLOCK_BYTES]:
                    blocks[index] = block
                    self._cache.put(keys[index], block)
        content = b"".join(blocks)[start % BLOCK_BYTES :][:length]
        if len(content) < length:
            raise EOFError(f"{self.location / name} ends before byte {start + length}")
        return content

    def _fetch(self, name: str, start: int, end: int) -> bytes:
        if name not in self._sizes:
            with suppress(EOFError):
                return self._store.read(name, start, end - start)
            entry = self._store.stat(name)
            self._sizes[name] = entry.size if entry else 0
        return self._store.read(name, start, max(0, min(end, self._sizes[name]) - start))

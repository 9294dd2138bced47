"""Writing files so that they appear whole or not at all."""

import ctypes
import errno
import itertools
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

PARTIAL_SUFFIX = ".partial"


def partial_name(path: Path) -> Path:
    """A hidden name beside `path` that no other writer uses."""
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


def unused_name(path: Path) -> Path:
    attempts = itertools.chain([path], (path.with_name(f"{path.name}.{n}") for n in itertools.count(2)))
    return next(attempt for attempt in attempts if not attempt.exists())


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Name `path` in the error of a full disk, which names no file or a hidden one."""
    try:
        yield
    except OSError as error:
        is_nameless = str(error.filename or PARTIAL_SUFFIX).endswith(PARTIAL_SUFFIX)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and is_nameless:
            error.filename = str(path)
        raise


@contextmanager
def whole_file(path: Path, sync: bool = True) -> Iterator[IO[bytes]]:
    """Write to a hidden file, then rename it to `path`. With `sync` the content also survives a power cut."""
    partial = partial_name(path)
    try:
        with writing_to(path), open(partial, "wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Remove what killed writers left. Only for a folder that nobody else is writing to."""
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace `path`, unless it already holds `text`: indexes are keyed by the time of the last change."""
    content = text.encode("utf-8", "surrogateescape")
    if not path.is_file() or path.read_bytes() != content:
        with whole_file(path) as file:
            file.write(content)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, sort_keys=True) + "\n")


def append(path: Path, content: bytes) -> None:
    """Add to a file and close it. A mounted bucket uploads only closed files, and may refuse to append."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with open(path, "ab" if size else "wb") as file:
            file.write(content)
    except OSError:
        earlier = path.read_bytes()[:size] if size else b""
        with whole_file(path, sync=False) as file:
            file.write(earlier + content)


def sync_disk(folder: Path) -> None:
    """Wait until all that was written to this folder's file system is on the disk. Only Linux can spare the others."""
    if (syncfs := getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)) is None:
        return os.sync()
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if syncfs(descriptor) and (number := ctypes.get_errno()) in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise OSError(number, os.strerror(number), str(folder))
    finally:
        os.close(descriptor)

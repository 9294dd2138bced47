"""Files that appear whole or not at all, locks, and text as people save it."""

import codecs
import fcntl
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from mert_plugin.errors import UserError

PARTIAL_SUFFIX = ".partial"


def partial_name(path: Path) -> Path:
    """A hidden name beside `path` that no other writer uses."""
    return path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


@contextmanager
def whole_file(path: Path, sync: bool = True) -> Iterator[IO[bytes]]:
    """Write to a hidden file, then rename it to `path`. With `sync` the content also survives a power cut."""
    partial = partial_name(path)
    try:
        with open(partial, "wb") as file:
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


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        try:
            return json.load(file)
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None


def open_text(path: Path, newline: str | None = None) -> IO[str]:
    """Open UTF-8 or UTF-16 text, with or without a byte-order mark, with any line ending."""
    try:
        with open(path, "rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        if wide:
            return open(path, encoding="utf-16", errors="replace", newline=newline)
        return open(path, encoding="utf-8-sig", errors="surrogateescape", newline=newline)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[IO[str]]:
    """Hold a lock that ends with the process. Without `wait`, raise BlockingIOError if another holds it.

    On a file system without locks, such as a mounted bucket, this goes ahead unlocked.
    """
    with open(path, "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            pass
        try:
            yield file
        finally:
            with suppress(OSError):  # forked children share the descriptor, so closing it would not be enough
                fcntl.flock(file, fcntl.LOCK_UN)

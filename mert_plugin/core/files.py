"""Local files: reading text, digests, atomic writes, locks, the cache folder and CSV."""

import csv
import ctypes
import errno
import hashlib
import io
import itertools
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote_to_bytes

from mert_plugin.core.errors import UserError

# Reading Unicode text and JSON, with errors that name the file.

UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        try:
            return json.load(file)
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None


@contextmanager
def reading_errors(path: Path, fix: str = "Save it again as UTF-8.") -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise UserError(f"{path} is damaged, or is not text. {fix}") from None
    except OSError as error:
        if error.filename is None or os.fspath(error.filename) != os.fspath(path):
            raise
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Stream Unicode text of any size. Other bytes pass unchanged, since they may be the name of a file."""
    import chardet

    with reading_errors(path), open(path, "rb") as file:
        found = chardet.detect(file.peek(256)[:256], include_encodings=UNICODE_ENCODINGS, no_match_encoding="utf-8")
        yield io.TextIOWrapper(file, found["encoding"] or "utf-8", errors="surrogateescape")


# Short digests of files and of values.


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:32]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode("utf-8", "backslashreplace")).hexdigest()[:16]


# Writing files so that they appear whole or not at all.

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


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock that ends with the process. Without `wait`, raise BlockingIOError if another holds it.

    On a file system without locks, such as a mounted bucket, this goes ahead unlocked: filelock's substitute there
    would outlive a killed process.
    """
    import filelock

    lock = filelock.FileLock(path, blocking=wait, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    try:
        yield
    finally:
        lock.release()


# Where the package keeps what it can make again.


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mert_plugin")


def node_cache_folder() -> Path:
    """A private folder on this node's own disk. A home folder is often on the network, or read-only."""
    folder = Path(tempfile.gettempdir(), f"mert_plugin-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(0, "it belongs to another user")
    except OSError as error:
        raise UserError(f"Cannot use {folder}: {error.strerror}. Set TMPDIR to another folder.") from None
    return folder


# CSV text for spreadsheets and for programs.

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "²": "$^2$", "±": r"$\pm$"}


def csv_text(rows: Iterable[Iterable[str]]) -> str:
    """Format rows as CSV with line feeds, escaping any cell that could be read as a formula or a line break."""
    lines = []
    for row in rows:  # the writer quotes a carriage return only if its own line ending has one
        csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(map(as_cell, row))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


_NUMBERS = r"([-+]?[0-9.]+(e[-+]?[0-9]+)?( |$))+|[-+]"


def as_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(_NUMBERS, text)
    return f"'{text}" if is_formula else text


def path_cell(path: Path, folder: Path) -> str:
    """Name a file in a table that lies in `folder`. A name that is not printable Unicode becomes a `file:` URL."""
    text = os.fspath(path.relative_to(folder) if path.is_relative_to(folder) else path)
    if re.search("[\ud800-\udfff\0-\x1f]", text) or text.startswith("file:") or text != text.rstrip():
        return f"file:{quote(os.fsencode(text))}"
    return f"./{text}" if re.match(r"[-=+@#\s]", text) else text


def named_path(cell: str, folder: Path) -> Path:
    """The reverse of `path_cell`."""
    is_url = cell.startswith("file:")
    return folder / (os.fsdecode(unquote_to_bytes(cell.removeprefix("file:"))) if is_url else cell)


def latex_text(rows: Sequence[Sequence[str]], left_columns: int = 2) -> str:
    """Write a header and rows as a `tabular`."""

    def escaped(cell: str) -> str:
        return re.sub(r"[\\~^²±&%$#_{}]", lambda match: _LATEX.get(match[0], f"\\{match[0]}"), cell)

    head, *body = (" & ".join(map(escaped, row)) + r" \\" for row in rows)
    columns = "l" * left_columns + "r" * (len(rows[0]) - left_columns)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", "\\end{tabular}\n"]
    )

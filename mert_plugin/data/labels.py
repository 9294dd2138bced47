"""Where the labels of a corpus come from, and label files as embedding rows that can be sliced."""

from __future__ import annotations

import hashlib
import logging
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mert_plugin.config.task import SPECIAL_SYMBOLS, teacher_name
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import digest, file_digest, open_text
from mert_plugin.core.urls import Location
from mert_plugin.data.caches import cached_index, mapped
from mert_plugin.data.layout import Layout, labels_override, read_dictionary
from mert_plugin.data.provenance import LABELS_RECORD, identities

if TYPE_CHECKING:
    from mert_plugin.data.corpus import ClipIndex, Split

logger = logging.getLogger(__name__)

_SLOW_BYTES = 50_000_000
_NUMPY_CHUNK_LABELS = 4_000_000
_DICTIONARY_FIX = (
    "A dictionary has one `symbol count` line for each symbol; for the codes 0 to 1023: "
    "seq 0 1023 | sed 's/$/ 1/' > dict.LABEL.txt"
)


class LabelStore(ABC):
    """The stored label sets of a corpus: label files, which fit any backend, or a backend's own."""

    location: Location
    is_numpy = False  # if so, the labels are stored as embedding rows, not as symbols

    @property
    @abstractmethod
    def folder(self) -> Path:
        """A local folder that holds the files of the teachers."""

    @abstractmethod
    def found(self, split: str) -> list[str]: ...

    @abstractmethod
    def require(self, splits: list[str], labels: list[str]) -> None:
        """Refuse a store that lacks a label set, and say what it has instead."""

    @abstractmethod
    def dictionary(self, label: str, split: str = "train") -> list[str]:
        """The symbol of each embedding row. An error names the labels of `split`."""

    @abstractmethod
    def identities(self, labels: Iterable[str]) -> dict[str, str]:
        """The identity of each label set's teacher, if known."""

    @abstractmethod
    def open(self, split: str, manifest: ClipIndex, symbols: Mapping[str, list[str]]) -> list[Labels]:
        """Check the labels of a split, and get ready to `read` them as rows of `symbols`. Returns any label files."""

    @abstractmethod
    def read(self, split: Split, row: int, first: int, count: int) -> np.ndarray:
        """The embedding rows of a clip, int32 [label sets, count]."""

    def start_reading(self, split: Split, row: int, first: int, count: int) -> None:  # noqa: B027
        """Begin to fetch labels from a remote corpus, since `read` will be asked for them soon."""


class LabelFiles(LabelStore):
    def __init__(self, folder: Path, is_numpy: bool, at_start: Callable[[Path], Path] = Path) -> None:
        """`at_start` tells where the content lies that a file had when the corpus was first read."""
        self.location, self.is_numpy, self._at_start = folder, is_numpy, at_start
        self._layout = Layout(folder, folder, is_numpy)

    @property
    def folder(self) -> Path:
        return self._layout.label_dir

    def found(self, split: str) -> list[str]:
        return self._layout.labels_found(split)

    def require(self, splits: list[str], labels: list[str]) -> None:
        for split in splits:
            for label in labels:
                if not (file := self._layout.labels(split, label)).is_file():
                    raise UserError(f"{file} is missing. {self._fix(split, label)}")
        for file in map(self._layout.dictionary, labels):
            if not file.is_file():
                raise UserError(f"{file} is missing. {_DICTIONARY_FIX}")

    def _fix(self, split: str, label: str) -> str:
        if label in LabelFiles(self.folder, not self.is_numpy).found(split):
            return f"It is there in the other format: set task.numpy_memmap_label={str(not self.is_numpy).lower()}."
        teacher = teacher_name(label)
        make = f"`mert prepare DATA --teacher {teacher if teacher in ('encodec', 'kmeans') else 'melrvq'}`"
        found = self.found(split)
        if not found:
            return (
                f"No labels were found. Make some with {make}, or use labels that need no files: 'task.labels=[rq_0]'."
            )
        fix = f"Labels found: {', '.join(found)}. Train on them with '{labels_override(found)}', or run {make}."
        bare = [name for name in found if not self._layout.dictionary(name).is_file()]
        return fix + (f" There is no dict.LABEL.txt for {listed(bare)}. {_DICTIONARY_FIX}" if bare else "")

    def dictionary(self, label: str, split: str = "train") -> list[str]:
        return read_dictionary(self._at_start(self._layout.dictionary(label)), self._layout.labels(split, label))

    def identities(self, labels: Iterable[str]) -> dict[str, str]:
        return identities(self.folder, labels, self._at_start(self.folder / LABELS_RECORD))

    def open(self, split: str, manifest: ClipIndex, symbols: Mapping[str, list[str]]) -> list[Labels]:
        read, layout = _numpy_labels if self.is_numpy else text_labels, self._layout
        return [
            read(self._at_start(layout.labels(split, label)), manifest, rows, layout.dictionary(label))
            for label, rows in symbols.items()
        ]

    def read(self, split: Split, row: int, first: int, count: int) -> np.ndarray:
        return np.array([labels.read(row, first, count) for labels in split.labels], np.int32)


def line_digest(line: bytes) -> int:
    """The digest of a line of labels, whose symbols have one space between them."""
    return int.from_bytes(hashlib.blake2b(line, digest_size=8).digest(), "little", signed=True)


class Labels:
    """One label set of a split. Each row of the manifest has `counts[row]` labels."""

    digests: np.ndarray | None = None  # of each row of a text file
    content = ""  # a digest of all rows

    def __init__(self, path: Path, flat: np.ndarray, starts: np.ndarray, counts: np.ndarray, kept: np.ndarray | None):
        self.path, self.counts = path, counts
        self._flat, self._starts, self._kept = flat, starts, kept

    def read(self, row: int, first: int, count: int) -> np.ndarray:
        start = self._starts[row] + first
        return self._flat[start : start + count]

    def where(self, row: int) -> str:
        if self.path.suffix == ".npy":
            return f"{self.path}, row {row}"
        return f"{self.path}, line {1 + (row if self._kept is None else self._kept[row])}"


def text_labels(path: Path, manifest: ClipIndex, symbols: list[str], dictionary: Path) -> Labels:
    """Read a text file with one line of space-separated symbols for each manifest row."""
    dtype = np.uint16 if len(symbols) <= 2**16 else np.int32
    index = cached_index(path, digest(symbols), lambda folder: _index_text(path, symbols, dictionary, dtype, folder))
    starts, counts, digests = mapped(index / "lines", np.int64).reshape(-1, 3).T
    rows, kept = len(manifest), None
    if len(counts) >= rows and not counts[rows:].any():  # a blank line among the rows is a clip too short for a label
        starts, counts, digests = starts[:rows], counts[:rows], digests[:rows]
    elif np.count_nonzero(counts) == rows:
        kept = np.flatnonzero(counts)
        starts, counts, digests = starts[kept], counts[kept], digests[kept]
    else:
        raise _count_error(path, int(np.count_nonzero(counts)), "lines", manifest)
    labels = Labels(path, mapped(index / "labels", dtype), starts, counts, kept)
    labels.digests, labels.content = digests, hashlib.sha256(digests.tobytes()).hexdigest()
    return labels


def _numpy_labels(path: Path, manifest: ClipIndex, symbols: list[str], dictionary: Path) -> Labels:
    """Read the original MERT's array [clips, frames], which holds embedding rows and is padded with -1."""
    try:
        table = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, OSError, EOFError) as error:
        raise UserError(f"{path} is not a NumPy array of numbers ({error}). Write it again with np.save.") from None
    if table.ndim != 2 or table.dtype.kind not in "iuf" or not table.flags.c_contiguous:
        raise UserError(
            f"{path} must be a C-ordered [clips, frames] array of numbers, not {table.dtype} {table.shape}."
        )
    if len(table) != len(manifest):
        raise _count_error(path, len(table), "rows", manifest)
    index = cached_index(path, len(symbols), lambda folder: _index_numpy(path, table, len(symbols), dictionary, folder))
    starts = np.arange(len(table)) * table.shape[1]
    labels = Labels(path, table.reshape(-1), starts, mapped(index / "counts", np.int64), None)
    labels.content = (index / "content").read_text()
    return labels


def _count_error(path: Path, count: int, unit: str, manifest: ClipIndex) -> UserError:
    return UserError(
        f"{path} has {count} {unit} of labels, but {manifest.path} has {len(manifest)} clips. "
        "Make the labels again from this manifest."
    )


def _index_text(path: Path, symbols: list[str], dictionary: Path, dtype: type, folder: Path) -> None:
    if path.stat().st_size > _SLOW_BYTES:
        logger.info("Indexing %s; later starts reuse the index.", path)
    row_of = {symbol: row for row, symbol in enumerate(symbols) if symbol not in SPECIAL_SYMBOLS}.__getitem__
    lines, start = array("q"), 0
    with open_text(path) as file, open(folder / "labels", "wb") as out:
        for number, line in enumerate(file, start=1):
            words = line.split()
            try:
                out.write(np.fromiter(map(row_of, words), dtype, len(words)).tobytes())
            except KeyError as error:
                raise UserError(
                    f"{path}, line {number}: the symbol {error.args[0][:40]!r} is not in {dictionary}. Labels are "
                    "separated by spaces, and the dictionary needs a `symbol count` line for each."
                ) from None
            lines.extend((start, len(words), line_digest(" ".join(words).encode("utf-8", "surrogateescape"))))
            start += len(words)
    (folder / "lines").write_bytes(lines.tobytes())


def _index_numpy(path: Path, table: np.ndarray, rows: int, dictionary: Path, folder: Path) -> None:
    step = max(1, _NUMPY_CHUNK_LABELS // max(1, table.shape[1]))
    (folder / "content").write_text(file_digest(path))
    with open(folder / "counts", "wb") as out:
        for first in range(0, len(table), step):
            chunk = table[first : first + step]
            counts = (chunk != -1).sum(axis=1, dtype=np.int64)
            valid = (chunk >= 0) & (chunk < rows) & (chunk % 1 == 0)
            wrong = np.argwhere(~valid & (np.arange(chunk.shape[1]) < counts[:, None]))
            if len(wrong):
                row, frame = wrong[0]
                raise UserError(
                    f"{path}, row {first + row}, frame {frame}: {chunk[row, frame]} is not one of the {rows} rows that "
                    f"{dictionary} gives. Use 0 to {rows - 1}, and -1 only as padding at the end of a row."
                )
            out.write(counts.tobytes())


def perplexity(weights: np.ndarray) -> float:
    """Return exp(entropy) of the normalised weights: the effective number of categories."""
    shares = weights[weights > 0] / weights.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))

"""Label files, as embedding rows that can be sliced without reading the rest."""

import hashlib
import logging
from array import array
from pathlib import Path

import numpy as np

from mert_plugin.config.task import SPECIAL_SYMBOLS
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, file_digest, open_text
from mert_plugin.data.caches import cached_index, mapped
from mert_plugin.data.unpacked import AnyManifest

logger = logging.getLogger(__name__)


_SLOW_BYTES = 50_000_000
_NUMPY_CHUNK_LABELS = 4_000_000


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


def text_labels(path: Path, manifest: AnyManifest, symbols: list[str], dictionary: Path) -> Labels:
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


def numpy_labels(path: Path, manifest: AnyManifest, symbols: list[str], dictionary: Path) -> Labels:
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


def _count_error(path: Path, count: int, unit: str, manifest: AnyManifest) -> UserError:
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


# Statistics of distributions.


def perplexity(weights: np.ndarray) -> float:
    """Return exp(entropy) of the normalised weights: the effective number of categories."""
    shares = weights[weights > 0] / weights.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


def centred_cosines(queries: np.ndarray, searched: np.ndarray) -> np.ndarray:
    """Compare vectors [count, width], less the mean of those that are searched. The result is [queries, searched]."""
    centre = searched.mean(axis=0, dtype=np.float64)
    queries, searched = (
        centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-30)
        for centred in (queries - centre, searched - centre)
    )
    return np.asarray(queries @ searched.T)


def mean_average_precision(vectors: np.ndarray, groups: np.ndarray) -> float:
    """How well each of `vectors` [count, width] ranks the others of its group first. One with no other is left out."""
    cosines = centred_cosines(vectors, vectors)
    np.fill_diagonal(cosines, -np.inf)
    hits = groups[np.argsort(-cosines, axis=1, kind="stable")[:, :-1]] == groups[:, None]
    hits = hits[hits.any(axis=1)]
    return float(np.mean((hits * hits.cumsum(axis=1) / np.arange(1, len(groups))).sum(axis=1) / hits.sum(axis=1)))

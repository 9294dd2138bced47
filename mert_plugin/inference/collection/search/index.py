"""One file with a vector for each track, so that a search need not open every embedding.

It is a cache. It names the state of the journal that it was built from, and is rebuilt as soon as that differs.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from tqdm import tqdm

from mert_plugin.errors import UserError, listed
from mert_plugin.inference.collection.journal import (
    HIDDEN_FOLDER,
    Entry,
    Journal,
    entry_line,
    is_intact,
    parse_entry,
    result_stamp,
)
from mert_plugin.inference.collection.request import LAYERS
from mert_plugin.inference.collection.results import mean_over_time, open_result
from mert_plugin.inference.collection.search.similarity import Whitening, default_layer
from mert_plugin.storage.cache import cache_folder
from mert_plugin.storage.digests import digest
from mert_plugin.storage.outputs import Output, Work
from mert_plugin.storage.writes import whole_file

_VERSION = 1  # raise it when the arrays or the similarity change


class NoEmbeddings(UserError):
    """The folder has nothing that can be searched."""


class _Arrays(NamedTuple):
    """The index file holds these in turn, each in the format of a .npy file. Rows are sorted by the audio's path."""

    vectors: np.ndarray  # [tracks, width], before whitening
    lengths: np.ndarray  # [tracks], after whitening
    centre: np.ndarray
    matrix: np.ndarray
    audio_digests: np.ndarray
    vector_keys: np.ndarray  # a row is carried over to the next index if its key is the same there
    offsets: np.ndarray  # [tracks + 1], into `lines`
    lines: np.ndarray  # the bytes of each track's journal line
    state: np.ndarray  # [1], the digest of what the index was built from


def _mapped(file: IO[bytes]) -> np.ndarray:
    """Map the next array of the file into memory."""
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.hasobject:
        raise ValueError("An index holds no Python objects.")
    start = file.tell()
    array = np.memmap(file, dtype, "r", start, shape)
    file.seek(start + array.nbytes)
    return np.asarray(array)


def _read(path: Path) -> _Arrays | None:
    with suppress(OSError, ValueError, EOFError), open(path, "rb") as file:
        return _Arrays(*(_mapped(file) for _ in _Arrays._fields))
    return None


def _position(work: Work, layer: int | None) -> int | None:
    """Return the position of the searched layer in each result, or None if the folder has no record of its layers."""
    if not (stored := work.settings.get(LAYERS)):
        if layer is not None:
            raise UserError("This folder does not record its layers. Leave out --layer, or run `mert embed` again.")
        return None
    depth = work.progress.get("depth", max(stored))
    if layer is None:
        return min(range(len(stored)), key=lambda at: (abs(stored[at] - default_layer(depth)), -stored[at]))
    if (counted := layer + depth + 1 if layer < 0 else layer) not in stored:
        raise UserError(f"These embeddings have only the layers {listed(stored, 50)}. Choose --layer among them.")
    return int(stored.index(counted))


def _tracks(journal: Journal, folder: Path) -> list[Entry]:
    """Return one entry for each audio file, without those whose embeddings were deleted or edited."""
    newest = {}
    for entry in sorted(journal.living(), key=lambda each: each.generation):
        if not entry.result_digest or is_intact(entry, f"{folder}/{entry.name}"):
            for audio, stamp in entry.sources.items():
                newest[audio] = entry._replace(audio=audio, audio_stamp=stamp, twins=None) if entry.twins else entry
    return [newest[audio] for audio in sorted(newest)]


def _vectors(
    folder: Path, tracks: Sequence[Entry], position: int | None, earlier: _Arrays | None
) -> Iterator[tuple[Entry, str, np.ndarray]]:
    """Yield each usable track with its key and its vector, which is read from its .npy file only if it is new."""
    known = {key: row for row, key in enumerate(earlier.vector_keys.tolist())} if earlier else {}
    for entry in tqdm(tracks, "Indexing", unit="track", delay=3, mininterval=1):
        file = f"{folder}/{entry.name}"
        key = digest(position, entry.result_digest or (entry.name, result_stamp(file)))
        if earlier and (row := known.get(key.encode())) is not None:
            yield entry, key, earlier.vectors[row]
        elif (layers := open_result(file)) is not None and (position or 0) < len(layers):
            vector = mean_over_time(layers[default_layer(len(layers) - 1) if position is None else position])
            if np.isfinite(vector).all():
                yield entry, key, vector


def _build(path: Path, rows: Iterator[tuple[Entry, str, np.ndarray]], state: str) -> _Arrays | None:
    """Write the index and return it, or None if there are no rows."""
    lines, digests, keys, width = [], [], [], 0
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        for entry, key, vector in rows:
            if len(vector) == (width := width or len(vector)):  # the second release let models share a folder
                spool.write(vector.tobytes())
                lines.append(entry_line(entry))
                digests.append(entry.audio_digest.encode())
                keys.append(key)
        if not lines:
            return None
        spool.flush()
        vectors = np.asarray(np.memmap(spool, np.float32, "r", shape=(len(lines), width)))
    whitening = Whitening.fit(vectors)
    arrays = _Arrays(
        vectors,
        whitening.lengths(vectors),
        *whitening,
        audio_digests=np.array(digests, "S32"),
        vector_keys=np.array(keys, "S"),
        offsets=np.cumsum([0, *map(len, lines)]),
        lines=np.frombuffer(b"".join(lines), np.uint8),
        state=np.array([state], "S"),
    )
    with whole_file(path) as file:
        for array in arrays:
            np.save(file, array)
    return arrays


class Index:
    def __init__(self, folder: Path, layer: int | None = None) -> None:
        """Open the folder's index, after bringing it up to date. That of a read-only folder goes to the cache."""
        self.folder, self.work = folder, Output(folder, "embed", is_file=False).read_record() or Work()
        position, journal = _position(self.work, layer), Journal(folder)
        self.layer: int | None = None if position is None else self.work.settings[LAYERS][position]
        state = digest(_VERSION, position, [(file.name, result_stamp(file)) for file in journal.files()])
        name = "index" if position is None else f"index.{position}"
        beside, cached = folder / HIDDEN_FOLDER / name, cache_folder() / "search" / f"{digest(str(folder))}.{name}"
        found = [arrays for arrays in map(_read, (beside, cached)) if arrays]
        arrays = next((each for each in found if each.state[0] == state.encode()), None)
        if arrays is None and journal.files():
            path = beside if os.access(beside.parent if beside.parent.exists() else folder, os.W_OK) else cached
            path.parent.mkdir(parents=True, exist_ok=True)
            arrays = _build(path, _vectors(folder, _tracks(journal, folder), position, next(iter(found), None)), state)
        if arrays is None:
            raise NoEmbeddings(
                f"{folder} has no embeddings whose audio is known. Give the --out folder of `mert embed`. If an "
                "earlier release wrote it, run that `mert embed` command again."
            )
        self._arrays, self.vectors, self.whitening = arrays, arrays.vectors, Whitening(arrays.centre, arrays.matrix)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, row: int) -> Entry:
        start, end = self._arrays.offsets[row : row + 2]
        if (entry := parse_entry(self._arrays.lines[start:end].tobytes())) is None:
            raise UserError(f"The search index is damaged. Delete {self.folder / HIDDEN_FOLDER}/index*, and try again.")
        return entry

    def __iter__(self) -> Iterator[Entry]:
        return map(self.__getitem__, range(len(self)))

    def spread(self, most: int) -> np.ndarray:
        """Return up to `most` rows, evenly spaced."""
        return np.linspace(0, len(self), min(most, len(self)), endpoint=False).astype(int)

    def row_of(self, audio_digest: str) -> int | None:
        rows = np.flatnonzero(self._arrays.audio_digests == audio_digest.encode())
        return int(rows[0]) if audio_digest and len(rows) else None

    def similarities(self, queries: np.ndarray) -> np.ndarray:
        """Compare vectors [queries, width] with every track, as [queries, tracks]."""
        weights = self.whitening.directions(queries) @ self.whitening.matrix.T
        products = weights @ self.vectors.T - (weights @ self.whitening.centre)[:, None]
        return np.asarray((products / self._arrays.lengths).clip(-1, 1))

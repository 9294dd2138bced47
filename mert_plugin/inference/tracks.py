"""Take many tracks through a model: decode them ahead in threads, batch their windows, and build each one's result.

It does not import torch, and asks for the model only when there is a window to encode.
"""

import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np

from mert_plugin.core.errors import UserError
from mert_plugin.core.parallel import interleaved
from mert_plugin.dsp.decoding import DecodeError, Window, Windowing

if TYPE_CHECKING:
    from mert_plugin.inference.embed import Embedder

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Blocks = Iterator[np.ndarray]  # mono float32 audio at the model's sample rate

_AHEAD_SECONDS = 320  # the decoded audio that may wait in each thread
_MOST_THREADS = 16
_MOST_STEPS = 1024  # how many windows and finished tracks may wait for one call of the model


class WindowOutput(NamedTuple):
    """What is kept of one window."""

    values: np.ndarray  # such as [layers, frames, width], or their sum over the frames
    frames: int


class ResultBuilder(ABC, Generic[T_co]):
    """Collects what the model gives for one track."""

    def listen(self, blocks: Blocks) -> Blocks:
        """Pass the track's audio on to the model. This runs in the thread that decodes it."""
        return blocks

    @abstractmethod
    def add(self, piece: WindowOutput) -> None: ...

    @abstractmethod
    def finish(self) -> T_co: ...


class Mean(ResultBuilder[np.ndarray]):
    """The mean over time, from pieces that are sums."""

    def __init__(self, dtype: str = "float32") -> None:
        self._total, self._frames, self._dtype = np.zeros(()), 0, dtype

    def add(self, piece: WindowOutput) -> None:
        self._total, self._frames = self._total + piece.values.astype(np.float64), self._frames + piece.frames

    def finish(self) -> np.ndarray:
        return np.asarray(self._total / self._frames, self._dtype)


class Joined(ResultBuilder[np.ndarray]):
    """All frames, [layers, frames, ...]."""

    def __init__(self) -> None:
        self._pieces: list[np.ndarray] = []

    def add(self, piece: WindowOutput) -> None:
        self._pieces.append(piece.values)

    def finish(self) -> np.ndarray:
        return np.concatenate(self._pieces, axis=1, dtype=np.float32)


class Means(ResultBuilder[np.ndarray]):
    """The mean of each stretch of `frames` frames, [layers, stretches, width]. The last stretch may be shorter."""

    def __init__(self, frames: float) -> None:
        self._frames, self._seen = frames, 0
        self._open, self._place = Mean(), 0
        self._finished: list[np.ndarray] = []

    def add(self, piece: WindowOutput) -> None:
        places = ((self._seen + np.arange(piece.frames)) / self._frames + 1e-9).astype(int)
        self._seen += piece.frames
        for place, first, count in zip(*np.unique(places, return_index=True, return_counts=True)):
            if place != self._place:
                self._finished.append(self._open.finish())
                self._open, self._place = Mean(), place
            self._open.add(WindowOutput(piece.values[:, first : first + count].sum(axis=1), count))

    def finish(self) -> np.ndarray:
        return np.stack([*self._finished, self._open.finish()], axis=1)


def _as_stored(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16" and max(values.max(), -values.min()) > np.finfo(np.float16).max:
        raise UserError("This model's states are too large for float16. Use --dtype float32, with another --out.")
    return np.ascontiguousarray(values, dtype)


class Frames:
    """Pieces [rows, frames, ...]. The number of frames is known only at the end, so they wait in a file in `folder`."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self._folder, self._dtype = folder, dtype
        self._sizes: list[int] = []  # of one row of each piece, in bytes

    def add(self, piece: WindowOutput) -> None:
        if not self._sizes:
            self._spool = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._shape = list(piece.values.shape)
            weakref.finalize(self, self._spool.close)
        else:
            self._shape[1] += piece.frames
        values = _as_stored(piece.values, self._dtype)
        self._sizes.append(values[0].nbytes)
        self._spool.write(values.data)

    def write(self, file: IO[bytes]) -> None:
        header = {"descr": np.dtype(self._dtype).str, "fortran_order": False, "shape": tuple(self._shape)}
        np.lib.format.write_array_header_1_0(file, header)
        for row in range(self._shape[0]):
            start = 0
            for size in self._sizes:
                self._spool.seek(start + row * size)
                file.write(self._spool.read(size))
                start += self._shape[0] * size


class NewResult(NamedTuple):
    file: Path  # among the staged files
    fingerprint: bytes  # of the audio


class NpyFile(ResultBuilder[NewResult]):
    """Writes a track's values to `file`. Given the audio's `rate_hz`, it also takes its fingerprint."""

    def __init__(self, file: Path, dtype: str, values: Frames | Mean | Means, rate_hz: int | None) -> None:
        self._file, self._dtype, self._values, self._rate_hz = file, dtype, values, rate_hz
        self._fingerprint = b""

    def listen(self, blocks: Blocks) -> Blocks:
        if self._rate_hz is None:
            yield from blocks
            return
        from mert_plugin.dsp.fingerprints import Fingerprinter  # imports SciPy

        yield from (printer := Fingerprinter(self._rate_hz)).through(blocks)
        self._fingerprint = printer.finish().to_bytes()

    def add(self, piece: WindowOutput) -> None:
        self._values.add(piece)

    def finish(self) -> NewResult:
        with open(self._file, "wb") as file:
            if isinstance(self._values, Frames):
                self._values.write(file)
            else:
                np.save(file, _as_stored(self._values.finish(), self._dtype))
        return NewResult(self._file, self._fingerprint)


_Step = tuple[int, ResultBuilder[T], Window | DecodeError | None]  # a track's windows end in its error, or in None


def _chunks(steps: Iterable[_Step[T]], embedder: Callable[[], "Embedder"]) -> Iterator[list[_Step[T]]]:
    chunk, samples = [], 0
    for step in steps:
        chunk.append(step)
        samples += len(step[2].samples) if isinstance(step[2], Window) else 0
        if not samples or samples >= embedder().wanted_samples or len(chunk) == _MOST_STEPS:
            yield chunk
            chunk, samples = [], 0
    yield chunk


def through_model(
    count: int,
    windows_of: Callable[[int, ResultBuilder[T]], Iterable[Window]],
    windowing: Windowing,
    embedder: Callable[[], "Embedder"],
    new_result: Callable[[], ResultBuilder[T]],
    threads: int,
) -> Generator[tuple[int, ResultBuilder[T] | DecodeError], None, None]:
    """Yield the index and the builder or the error of each of `count` tracks, in the order in which they finish."""

    def lane(indices: range) -> Iterator[_Step[T]]:
        for index in indices:
            result = new_result()
            try:
                yield from ((index, result, window) for window in windows_of(index, result))
            except DecodeError as error:
                yield index, result, error
            except OSError as error:
                yield index, result, DecodeError(f"unreadable: {error.strerror}")
            else:
                yield index, result, None

    threads, ahead = min(threads, _MOST_THREADS, count), _AHEAD_SECONDS * windowing.sample_rate_hz
    lanes = [lane(range(first, count, threads)) for first in range(threads)]
    with closing(interleaved(lanes, ahead // windowing.size_samples)) as steps:
        for chunk in _chunks(steps, embedder):
            windows = [step for _, _, step in chunk if isinstance(step, Window)]
            pieces = iter(embedder().pieces(windows) if windows else ())
            for index, result, step in chunk:
                if isinstance(step, Window):
                    result.add(next(pieces))
                else:
                    yield index, step or result


def in_order(numbered: Iterable[tuple[int, T]]) -> Iterator[T]:
    """Yield items by their numbers from 0, each as soon as all before it have come."""
    waiting, due = dict[int, T](), 0
    for number, item in numbered:
        waiting[number] = item
        while due in waiting:
            yield waiting.pop(due)
            due += 1

"""Take many tracks through a model: decode them ahead in threads, batch their windows, and collect each one's result.

It does not import torch, and asks for the model only when there is a window to encode.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from mert_plugin.core.parallel import interleaved
from mert_plugin.dsp.decoding import DecodeError, Window, Windowing

_AHEAD_SECONDS = 320  # the decoded audio that may wait in each thread
_MOST_THREADS = 16
_MOST_STEPS = 1024  # how many windows and finished tracks may wait for one call of the model


class WindowOutput(NamedTuple):
    """What is kept of one window."""

    values: np.ndarray  # such as [layers, frames, width], or their sum over the frames
    frames: int


class Encoder(Protocol):
    @property
    def wanted_samples(self) -> int:
        """How much audio to give `pieces` at once."""

    def pieces(self, windows: Sequence[Window]) -> list[WindowOutput]: ...


class ResultBuilder(Protocol):
    def add(self, piece: WindowOutput) -> None: ...


R = TypeVar("R", bound=ResultBuilder)
_Step = tuple[int, Window | DecodeError | None]  # a track's windows are followed by its error, or by None


class Mean:
    """The mean over time, from pieces that are sums."""

    def __init__(self) -> None:
        self._total, self._frames = np.zeros(()), 0

    def add(self, piece: WindowOutput) -> None:
        self._total, self._frames = self._total + piece.values.astype(np.float64), self._frames + piece.frames

    def array(self) -> np.ndarray:
        return np.asarray(self._total / self._frames)


class Joined:
    """All frames, [layers, frames, ...]."""

    def __init__(self) -> None:
        self._pieces: list[np.ndarray] = []

    def add(self, piece: WindowOutput) -> None:
        self._pieces.append(piece.values)

    def array(self) -> np.ndarray:
        return np.concatenate(self._pieces, axis=1)


class Means:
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
                self._finished.append(self._open.array().astype(np.float32))
                self._open, self._place = Mean(), place
            self._open.add(WindowOutput(piece.values[:, first : first + count].sum(axis=1), count))

    def array(self) -> np.ndarray:
        return np.stack([*self._finished, self._open.array().astype(np.float32)], axis=1)


def _steps(indices: range, windows_of: Callable[[int], Iterable[Window]]) -> Iterator[_Step]:
    for index in indices:
        try:
            yield from ((index, window) for window in windows_of(index))
        except DecodeError as error:
            yield index, error
        except OSError as error:
            yield index, DecodeError(f"unreadable: {error.strerror}")
        else:
            yield index, None


def _chunks(steps: Iterable[_Step], encoder: Callable[[], Encoder]) -> Iterator[list[_Step]]:
    chunk, samples = [], 0
    for step in steps:
        chunk.append(step)
        samples += len(step[1].samples) if isinstance(step[1], Window) else 0
        if not samples or samples >= encoder().wanted_samples or len(chunk) == _MOST_STEPS:
            yield chunk
            chunk, samples = [], 0
    yield chunk


def through_model(
    count: int,
    windows_of: Callable[[int], Iterable[Window]],
    windowing: Windowing,
    encoder: Callable[[], Encoder],
    new_result: Callable[[int], R],
    threads: int,
) -> Generator[tuple[int, R | DecodeError], None, None]:
    """Yield the index and the result or the error of each of `count` tracks, in the order in which they finish."""
    threads, ahead = min(threads, _MOST_THREADS, count), _AHEAD_SECONDS * windowing.sample_rate_hz
    lanes = [_steps(range(first, count, threads), windows_of) for first in range(threads)]
    unfinished: dict[int, R] = {}
    with closing(interleaved(lanes, ahead // windowing.size_samples)) as steps:
        for chunk in _chunks(steps, encoder):
            windows = [step for _, step in chunk if isinstance(step, Window)]
            pieces = iter(encoder().pieces(windows) if windows else ())
            for index, step in chunk:
                result = unfinished.pop(index) if index in unfinished else new_result(index)
                if isinstance(step, Window):
                    result.add(next(pieces))
                    unfinished[index] = result
                else:
                    yield index, step or result

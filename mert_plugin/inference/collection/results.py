"""Write a track's .npy file from the pieces that the model gives, and read it again."""

import tempfile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

_FRAMES_READ = 4096


class Piece(NamedTuple):
    """The states of one window."""

    values: np.ndarray  # [layers, frames, width], or their sum over the frames, [layers, width]
    frames: int


class PooledResult:
    def __init__(self) -> None:
        self._total, self._frames = np.zeros(()), 0

    def add(self, piece: Piece) -> None:
        self._total, self._frames = self._total + piece.values.astype(np.float64), self._frames + piece.frames

    def write(self, file: IO[bytes]) -> None:
        np.save(file, (self._total / self._frames).astype("<f4"))

    def close(self) -> None:
        pass


class FrameResult:
    """The number of frames is known only at the end, so the pieces wait in a temporary file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._frames: list[int] = []

    def add(self, piece: Piece) -> None:
        self._layers, _, self._width = piece.values.shape
        self._frames.append(piece.frames)
        self._spool.write(piece.values.astype("<f4", copy=False).tobytes())

    def write(self, file: IO[bytes]) -> None:
        shape = (self._layers, sum(self._frames), self._width)
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for layer in range(self._layers):
            start = 0
            for size in (4 * frames * self._width for frames in self._frames):
                self._spool.seek(start + layer * size)
                file.write(self._spool.read(size))
                start += self._layers * size

    def close(self) -> None:
        self._spool.close()


def is_whole(path: str | Path) -> bool:
    """Tell whether a .npy file is complete; a power cut may have truncated it."""
    try:
        np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def open_result(path: str | Path) -> np.ndarray | None:
    """Map a .npy file into memory. Return None if it is missing, cut short, or not shaped like an embedding."""
    try:
        values = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return None
    is_embedding = isinstance(values, np.ndarray) and values.ndim in (2, 3) and values.size and values.dtype == "<f4"
    return values if is_embedding else None


def mean_over_time(layer: np.ndarray) -> np.ndarray:
    """Turn one layer of a result, [frames, width] or already pooled, into [width]."""
    return np.asarray(layer if layer.ndim == 1 else layer.mean(axis=0, dtype=np.float64), np.float32)


def rounding_tolerance(device_type: str) -> float:
    """Return how far two computations of one result may differ.

    A GPU may convolve in TF32, and earlier releases took the mel front end's FFT in float32.
    """
    return 1e-2 if device_type == "cuda" else 1e-3


def agree(old: np.ndarray | None, new: np.ndarray | None, tolerance: float) -> bool:
    """Tell whether each layer of two results differs by at most `tolerance` of its largest value."""
    if old is None or new is None or old.shape != new.shape:
        return False
    for then, now in zip(old, new):
        parts = [slice(start, start + _FRAMES_READ) for start in range(0, len(now), _FRAMES_READ)]
        limit = tolerance * max(now.max(), -now.min())
        if not all(np.abs(then[part] - now[part]).max() <= limit for part in parts):
            return False
    return True

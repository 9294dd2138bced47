"""Turn audio files into the .npy files of a folder."""

import itertools
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from mert_plugin.core.errors import UserError
from mert_plugin.core.outputs import Provenance
from mert_plugin.dsp.decoding import Damage, DecodeError, Window, Windowing, decode
from mert_plugin.dsp.fingerprints import Fingerprinter
from mert_plugin.inference.results import SAMPLES_COMPARED, audio_digest, audio_stamp
from mert_plugin.inference.tracks import Mean, Means, WindowOutput, through_model
from mert_plugin.inference.update import EmbedRequest

if TYPE_CHECKING:
    from mert_plugin.inference.embed import Embedder


# Write a track's .npy file from the pieces that the model gives, and read it again.

_FRAMES_READ = 4096


class FrameResult:
    """Pieces [rows, frames, ...]. The number of frames is known only at the end, so they wait in a file in `folder`."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self._folder, self._dtype = folder, dtype
        self._sizes: list[int] = []  # of one row of each piece, in bytes

    def add(self, piece: WindowOutput) -> None:
        if not self._sizes:
            self._spool, self._shape = tempfile.TemporaryFile(dir=self._folder), list(piece.values.shape)  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
        else:
            self._shape[1] += piece.frames
        values = as_stored(piece.values, self._dtype)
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


def as_stored(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "float16" and max(values.max(), -values.min()) > np.finfo(np.float16).max:
        raise UserError("This model's states are too large for float16. Use --dtype float32, with another --out.")
    return np.ascontiguousarray(values, dtype)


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
    is_embedding = (
        isinstance(values, np.ndarray) and values.ndim in (2, 3) and values.size and values.dtype in ("<f4", "<f2")
    )
    return values if is_embedding else None


def mean_over_time(layer: np.ndarray) -> np.ndarray:
    """Turn one layer of a result, [frames, width] or already pooled, into [width]."""
    return np.asarray(layer if layer.ndim == 1 else layer.mean(axis=0, dtype=np.float64), np.float32)


def rounding_tolerance(device_type: str, precision: str = "fp32") -> float:
    """Return how far two computations of one result may differ.

    A GPU may convolve in TF32, and earlier releases took the mel front end's FFT in float32.
    """
    return 1e-1 if precision != "fp32" else 1e-2 if device_type == "cuda" else 1e-3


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


def codes_agree(old: Path, new: Path) -> bool:
    """Tell whether two files of codes are the same, but for the few frames that rounding gives another first code."""
    if not is_whole(old):
        return False
    then, now = np.load(old), np.load(new)
    return then.shape == now.shape and then.dtype == now.dtype and bool(np.mean(then[0] == now[0]) > 0.8)


# Turn audio files into the .npy files of a folder, and identify each file while it is read.


@dataclass
class AudioReading:
    """An audio file, and what reading it has found out."""

    audio: Path
    name: Path  # of its .npy file, unless other audio has that name
    stamp: str = ""
    digest: str = ""
    is_known: bool = False  # the folder has an embedding of the same bytes, so the file was not decoded
    fingerprint: bytes = b""
    damage: Damage = field(default_factory=Damage)
    error: str = ""


class Computation:
    def __init__(self, request: EmbedRequest, work: Provenance, staged: Path, threads: int) -> None:
        self._request, self._work, self._staged, self._threads = request, work, staged, threads
        self.result = staged / "result.npy"

    @cached_property
    def _embedder(self) -> "Embedder":
        if self._request.settings != self._work.settings:
            raise UserError(f"{self._request.model} changed while this command ran. Give a checkpoint that stays.")
        return self._request.embedder

    def tracks(self, files: Sequence[tuple[Path, Path]], is_known: Callable[[str], bool]) -> Iterator[AudioReading]:
        """Yield each (audio, name) as a finished track. Unless it is known or has an error, it is in `result` then."""
        request, windowing = self._request, Windowing(**self._work.progress["windowing"])
        started: dict[int, AudioReading] = {}

        def windows(index: int) -> Iterator[Window]:
            started[index] = track = AudioReading(*files[index])
            track.stamp, track.digest = audio_stamp(track.audio), audio_digest(track.audio)
            track.is_known = is_known(track.digest)
            if not track.is_known:
                printer = Fingerprinter(windowing.sample_rate_hz)
                read = printer.through if request.is_searched else iter
                yield from windowing.cut(decode(track.audio, windowing.sample_rate_hz, read, track.damage))
                track.fingerprint = printer.finish().to_bytes() if request.is_searched else b""

        def new_result(index: int) -> FrameResult | Mean | Means:
            if request.pool_seconds:
                return Means(request.pool_seconds * windowing.sample_rate_hz / windowing.hop_samples)
            return Mean() if request.pool else FrameResult(self._staged, request.dtype)

        results = through_model(len(files), windows, windowing, lambda: self._embedder, new_result, self._threads)
        with closing(results):
            for index, result in results:
                track = started.pop(index)
                if isinstance(result, DecodeError):
                    track.error = str(result)
                elif not track.is_known:
                    with open(self.result, "wb") as file:
                        if isinstance(result, FrameResult):
                            result.write(file)
                        else:
                            np.save(file, as_stored(result.array(), request.dtype))
                yield track

    def matches(self, stored: Path, precision: str | None = None) -> bool:
        """Tell whether `result` is the same as a stored file, apart from the rounding of `precision` or the model's."""
        if self._request.dtype == "int16":
            return codes_agree(stored, self.result)
        tolerance = rounding_tolerance(self._embedder.model.device.type, precision or self._embedder.model.precision)
        return agree(open_result(stored), open_result(self.result), tolerance)

    def reproduces(self, files: Iterable[tuple[Path, Path]]) -> bool:
        """Tell whether the model reproduces one of the first few (audio, .npy file) pairs."""
        for pair in itertools.islice(files, SAMPLES_COMPARED):
            (track,) = self.tracks([pair], lambda digest: False)
            if not track.error and self.matches(track.name, "fp32"):  # as in every release without a record
                return True
        return False

"""Turn audio files into the .npy files of a folder, and identify each file while it is read."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mert_plugin.audio.decode import Damage, DecodeError, decode
from mert_plugin.audio.fingerprint import Fingerprinter
from mert_plugin.audio.windowing import Window, Windowing
from mert_plugin.errors import UserError
from mert_plugin.inference.collection.journal import audio_stamp
from mert_plugin.inference.collection.request import Request
from mert_plugin.inference.collection.results import (
    FrameResult,
    agree,
    as_stored,
    codes_agree,
    open_result,
    rounding_tolerance,
)
from mert_plugin.inference.embedding_folder import SAMPLES_COMPARED, audio_digest
from mert_plugin.inference.tracks import Mean, Means, through_model
from mert_plugin.storage.outputs import Work

if TYPE_CHECKING:
    from mert_plugin.inference.embed import Embedder


@dataclass
class Track:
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
    def __init__(self, request: Request, work: Work, staged: Path, threads: int) -> None:
        self._request, self._work, self._staged, self._threads = request, work, staged, threads
        self.result = staged / "result.npy"

    @cached_property
    def _embedder(self) -> "Embedder":
        if self._request.settings != self._work.settings:
            raise UserError(f"{self._request.model} changed while this command ran. Give a checkpoint that stays.")
        return self._request.embedder

    def tracks(self, files: Sequence[tuple[Path, Path]], is_known: Callable[[str], bool]) -> Iterator[Track]:
        """Yield each (audio, name) as a finished track. Unless it is known or has an error, it is in `result` then."""
        request, windowing = self._request, Windowing(**self._work.progress["windowing"])
        started: dict[int, Track] = {}

        def windows(index: int) -> Iterator[Window]:
            started[index] = track = Track(*files[index])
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

"""Turn audio files into embeddings: decode ahead, run the model in batches, and collect each track's result."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from mert_plugin.audio.windowing import Windowing
from mert_plugin.errors import UserError
from mert_plugin.inference.collection.reading import Step, Track, read_ahead
from mert_plugin.inference.collection.request import Request
from mert_plugin.inference.collection.results import FrameResult, PooledResult, agree, open_result, rounding_tolerance
from mert_plugin.inference.embedding_folder import SAMPLES_COMPARED
from mert_plugin.storage.outputs import Work

if TYPE_CHECKING:
    from mert_plugin.inference.collection.batching import Batcher

_MOST_THREADS = 16
_MOST_STEPS = 1024  # how many windows and finished tracks may wait for one call of the model


class Computation:
    def __init__(self, request: Request, work: Work, staged: Path, threads: int) -> None:
        self._request, self._work, self._staged = request, work, staged
        self._threads = min(threads, _MOST_THREADS)
        self.result = staged / "result.npy"

    @cached_property
    def _batcher(self) -> "Batcher":
        from mert_plugin.inference.collection.batching import Batcher

        if self._request.settings != self._work.settings:
            raise UserError(f"{self._request.model} changed while this command ran. Give a checkpoint that stays.")
        return Batcher(self._request.embedder, self._request.pool)

    def _chunks(self, steps: Iterable[Step]) -> Iterator[list[Step]]:
        chunk, samples = [], 0
        for step in steps:
            chunk.append(step)
            samples += len(step[1].samples) if step[1] else 0
            if not samples or samples >= self._batcher.wanted_samples or len(chunk) == _MOST_STEPS:
                yield chunk
                chunk, samples = [], 0
        yield chunk

    def tracks(self, files: Sequence[tuple[Path, Path]], is_known: Callable[[str], bool]) -> Iterator[Track]:
        """Yield each (audio, name) as a finished track. Unless it is known or has an error, it is in `result` then."""
        windowing = Windowing(**self._work.progress["windowing"])
        unfinished: dict[Track, PooledResult | FrameResult] = {}
        with closing(read_ahead(files, windowing, is_known, self._threads)) as steps:
            for chunk in self._chunks(steps):
                windows = [window for _, window in chunk if window]
                pieces = iter(self._batcher.encode(windows) if windows else ())
                for track, window in chunk:
                    if track not in unfinished:
                        is_framed = window and not self._request.pool
                        unfinished[track] = FrameResult(self._staged) if is_framed else PooledResult()
                    if window:
                        unfinished[track].add(next(pieces))
                        continue
                    with closing(unfinished.pop(track)) as result:
                        if not (track.is_known or track.error):
                            with open(self.result, "wb") as file:
                                result.write(file)
                    yield track

    def matches(self, stored: Path) -> bool:
        """Tell whether `result` is the same as a stored file, apart from rounding."""
        tolerance = rounding_tolerance(self._request.embedder.model.device.type)
        return agree(open_result(stored), open_result(self.result), tolerance)

    def reproduces(self, files: Iterable[tuple[Path, Path]]) -> bool:
        """Tell whether the model reproduces one of the first few (audio, .npy file) pairs."""
        for pair in itertools.islice(files, SAMPLES_COMPARED):
            (track,) = self.tracks([pair], lambda digest: False)
            if not track.error and self.matches(track.name):
                return True
        return False

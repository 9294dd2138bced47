"""Decode audio files ahead of the model, in threads, with a bounded amount of memory."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from mert_plugin.audio.decode import Damage, DecodeError, decode
from mert_plugin.audio.fingerprint import Fingerprinter
from mert_plugin.audio.windowing import Window, Windowing
from mert_plugin.inference.collection.journal import audio_stamp
from mert_plugin.inference.embedding_folder import audio_digest

T = TypeVar("T")

_AHEAD_SECONDS = 320  # the decoded audio that may wait in each thread


@dataclass(eq=False)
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


Step = tuple[Track, Window | None]  # None follows a track's last window


def _steps(track: Track, windowing: Windowing, is_known: Callable[[str], bool]) -> Iterator[Step]:
    try:
        track.stamp, track.digest = audio_stamp(track.audio), audio_digest(track.audio)
        track.is_known = is_known(track.digest)
        if not track.is_known:
            printer = Fingerprinter(windowing.sample_rate_hz)
            blocks = decode(track.audio, windowing.sample_rate_hz, printer.through, track.damage)
            yield from ((track, window) for window in windowing.cut(blocks))
            track.fingerprint = printer.finish().to_bytes()
    except DecodeError as error:
        track.error = str(error)
    except OSError as error:
        track.error = f"unreadable: {error.strerror}"
    yield track, None


def interleaved(sources: Sequence[Iterable[T]], ahead: int) -> Generator[T, None, None]:
    """Run each source in a thread, at most `ahead` items ahead, and yield one item of each in turn.

    The order does not depend on timing, so the same command always makes the same batches.
    """
    stopped = threading.Event()

    def fill(source: Iterable[T], waiting: "queue.Queue[T | BaseException]") -> None:
        try:
            for item in source:
                waiting.put(item)
                if stopped.is_set():
                    return
            waiting.put(StopIteration())
        except BaseException as error:
            waiting.put(error)

    queues: list[queue.Queue[T | BaseException]] = [queue.Queue(max(2, ahead)) for _ in sources]
    threads = [threading.Thread(target=fill, args=pair, daemon=True) for pair in zip(sources, queues)]
    for thread in threads:
        thread.start()
    try:
        turns = deque(queues)
        while turns:
            if not isinstance(item := turns[0].get(), BaseException):
                turns.rotate(-1)
                yield item
            elif isinstance(item, StopIteration):
                turns.popleft()
            else:
                raise item
    finally:
        stopped.set()
        for waiting, thread in zip(queues, threads):
            with suppress(queue.Empty):
                while True:
                    waiting.get_nowait()
            thread.join()


def read_ahead(
    files: Sequence[tuple[Path, Path]], windowing: Windowing, is_known: Callable[[str], bool], threads: int
) -> Generator[Step, None, None]:
    """Yield the windows of (audio, name) pairs. `is_known` gets a file's digest, and can spare it the decoding."""

    def lane(first: int) -> Iterator[Step]:
        for audio, name in files[first::threads]:
            yield from _steps(Track(audio, name), windowing, is_known)

    ahead = _AHEAD_SECONDS * windowing.sample_rate_hz // windowing.size_samples
    return interleaved([lane(first) for first in range(min(threads, len(files)))], ahead)

"""Stream any audio file as mono at one sample rate. Every command reads users' audio through this module."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import av
import numpy as np
import soundfile
import soxr

from mert_plugin.audio.segments import LOUDEST
from mert_plugin.audio.streams import Damage, frames
from mert_plugin.dsp.downmix import downmixed

T = TypeVar("T")
Blocks = Iterator[tuple[np.ndarray, int]]  # float32 with time first, and its sample rate

_BLOCK_FRAMES = 1 << 16
_LEAST_RATE_HZ = 1000


class DecodeError(Exception):
    """A file has no usable audio. The message says why, but does not name the file."""


def decode(path: Path, rate_hz: int, consume: Callable[[Iterator[np.ndarray]], T], damage: Damage | None = None) -> T:
    """Call `consume` on the file's mono blocks at `rate_hz`, and return its result."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        raise DecodeError(f"unreadable: {'it is empty' if os.path.isfile(path) else 'not a file'}")
    return consume(resampled(downmixed(_checked(_blocks(path, damage or Damage()))), rate_hz))


def blocks_of(path: Path, rate_hz: int, damage: Damage | None = None) -> Iterator[np.ndarray]:
    """Yield the file's mono blocks at `rate_hz`."""
    yield from decode(path, rate_hz, iter, damage)


def from_samples(samples: np.ndarray, from_hz: int, to_hz: int) -> Iterator[np.ndarray]:
    """Yield the mono blocks that a file would give if it held `samples` [frames, channels], as floats or as PCM."""
    parts = (samples[first : first + _BLOCK_FRAMES] for first in range(0, len(samples), _BLOCK_FRAMES))
    return resampled(downmixed(_checked((_full_scale(part), from_hz) for part in parts)), to_hz)


def _full_scale(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    return np.multiply(values, 2.0 ** (1 - 8 * values.itemsize), dtype=np.float32) - (values.dtype.kind == "u")


def _checked(blocks: Blocks) -> Blocks:
    for block, rate_hz in blocks:
        if rate_hz < _LEAST_RATE_HZ:
            raise DecodeError(f"unreadable: its sample rate is {rate_hz} Hz")
        if not np.isfinite(peak := max(block.max(), -block.min())):
            raise DecodeError("non-finite: it holds NaN or infinite samples")
        if peak > LOUDEST:
            raise DecodeError(f"too loud: it reaches {peak:.6g}, not 1, so its floats may need dividing by 32768")
        yield block, rate_hz


def _floats(frame: Any) -> tuple[np.ndarray, int]:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if frame.format.name == "fltp":  # as from a lossy codec, where a flipped bit can give any level
        values = values.clip(-LOUDEST, LOUDEST)
    return _full_scale(values), frame.sample_rate


def _blocks(path: Path, damage: Damage) -> Blocks:
    fifo = av.AudioFifo()
    try:
        for frame in frames(path, damage):
            frame.pts = None
            try:
                fifo.write(frame)
            except ValueError:  # the sample rate or the channels have changed
                yield from map(_floats, filter(None, [fifo.read()]))
                (fifo := av.AudioFifo()).write(frame)
            while fifo.samples > _BLOCK_FRAMES:
                yield _floats(fifo.read(_BLOCK_FRAMES))
    except (av.FFmpegError, OSError) as error:
        # FFmpeg refuses big-endian floats in a WAV, a tag in front of one, and some Oggs that libsndfile reads.
        if path.suffix.lower() in (".wav", ".wave", ".aif", ".aiff", ".ogg", ".oga") and not damage.seconds:
            with suppress(soundfile.SoundFileError):
                return (yield from soundfile_blocks(path))
        raise DecodeError(f"unreadable: {error.strerror}") from None
    yield from map(_floats, filter(None, [fifo.read()]))


def soundfile_blocks(path: Path) -> Blocks:
    with soundfile.SoundFile(os.fsencode(path)) as sound:
        while len(block := sound.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
            yield block, sound.samplerate


def resampled(blocks: Blocks, rate_hz: int) -> Iterator[np.ndarray]:
    stream, stream_hz, nothing = None, None, np.zeros(0, np.float32)
    for block, block_hz in blocks:
        if block_hz != stream_hz:
            if stream is not None:
                yield stream.resample_chunk(nothing, last=True)
            stream, stream_hz = None if block_hz == rate_hz else soxr.ResampleStream(block_hz, rate_hz, 1), block_hz
        yield block if stream is None else stream.resample_chunk(block)
    if stream_hz is None:
        raise DecodeError("unreadable: it holds no samples")
    if stream is not None:
        yield stream.resample_chunk(nothing, last=True)


def windows(blocks: Iterable[np.ndarray], size: int, hop: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield a window of `size` samples every `hop`, and whether it is the last one, which may be shorter."""
    held: list[np.ndarray] = []
    count = 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while count > size:
            joined = np.concatenate(held) if len(held) > 1 else held[0]
            yield joined[:size], False
            held, count = [joined[hop:]], count - hop
    if count:
        yield np.concatenate(held), True

"""Users' audio, streamed as mono at one sample rate. Every command reads audio files through this module."""

import functools
import io
import math
import mmap
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import av
import numpy as np
import soundfile
import soxr

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.dsp.clips import LOUDEST

# Decode a file's frames with FFmpeg, and detect damage such as gaps and truncation.

_JUMP_SECONDS, _SLACK_SECONDS = 0.1, 0.25  # between two frames' timestamps; between a stated length and the true one
_NEXT_OF_CHAIN, _TAG = b"OggS\x00\x02", re.compile(rb"ID3[\x02-\x04]\x00|APETAGEX")
_NO_SAMPLES = re.compile(rb"\x00*(\Z|ID3|TAG|APETAGEX|[\w ]{4}([\x00-\x03]|...[\x00-\x03]))", re.DOTALL)  # or a chunk


@dataclass
class Damage:
    """The damage found so far while decoding. Times are in seconds of decoded audio."""

    seconds: float = 0.0
    holes: list[float] = field(default_factory=list)  # the times of gaps in the audio
    ending: str = ""  # how its length disagrees with its header's

    def __str__(self) -> str:
        parts = [f"it has a hole at {hole:.1f} s" for hole in self.holes[:1]]
        parts += [f"{self.ending} after {self.seconds:.1f} s"] if self.ending else []
        return f"damaged: {', and '.join(parts)}" if parts else ""


def quality_of(path: Path) -> list[int]:
    """How well a file keeps its recording, as `rated` gives it. Empty if its header cannot be read."""
    options = {"protocol_whitelist": "file", "max_probe_packets": "1"}
    with (
        suppress(av.FFmpegError, OSError),
        av.open(f"file:{path.absolute()}", metadata_errors="ignore", options=options) as file,
    ):
        if (stream := file.streams.best("audio")) is not None and (context := stream.codec_context) is not None:
            is_lossless = context.codec.lossless and not context.name.startswith("dca")  # DTS can be, but rarely is
            return rated(context.sample_rate, is_lossless, context.bit_rate or file.bit_rate or 0)
    return []


def rated(rate_hz: int, is_lossless: bool, bits_per_second: float) -> list[int]:
    """A value that is larger for the better of two copies. Bit rates count in steps of 41%."""
    bits = 0 if is_lossless else round(2 * math.log2(max(1, bits_per_second)))
    return [min(rate_hz, SAMPLE_RATE_HZ), int(is_lossless), bits]


def frames(path: Path, damage: Damage) -> Iterator[Any]:
    """Yield the frames of the audio stream that a player would choose, through any concatenated files."""
    start = 0
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        while start >= 0:
            # Only the file itself: a playlist under an audio name could otherwise send FFmpeg to other addresses.
            options = {"protocol_whitelist": "file", "skip_initial_bytes": str(start)}
            if path.suffix.lower() in (".wav", ".wave", ".w64", ".rf64", ".bwf") and any(content[4096:8192]):
                options["max_probe_packets"] = "3"  # DTS shows as soon as there is sound; a full search takes 30 ms
            try:
                with av.open(f"file:{path.absolute()}", metadata_errors="ignore", options=options) as container:
                    start = yield from _part(container, content, start, damage)
            except av.FFmpegError:
                if not start:
                    raise
                damage.ending = "it breaks off" * (content.find(_NEXT_OF_CHAIN, start, start + 6) > 0)
                start = tag.start() if (tag := _TAG.search(content, start + 1)) else -1  # this tag led to no audio


def _part(container: Any, content: mmap.mmap, start: int, damage: Damage) -> Generator[Any, None, int]:
    """Yield one concatenated part's frames. Return the byte offset at which the next may begin, or -1."""
    if (stream := container.streams.best("audio")) is None:
        raise av.error.DecoderNotFoundError(0, "it has no audio stream")
    kind, before, first, last, due, has_failed = container.format.name, damage.seconds, None, None, None, False
    stream.codec_context.options = {"err_detect": "crccheck+explode"} if kind == "flac" else {}
    following = -1  # FFmpeg cannot follow an Ogg chain from one codec or sample rate to another
    try:
        for packet in container.demux(stream):
            if packet.size and (position := packet.pos) is not None:
                following = content.find(_NEXT_OF_CHAIN, position + 1) if kind == "ogg" and not first else following
                if position >= following > 0:
                    break
                first, last = first or packet, packet
            try:
                decoded = packet.decode()
            except av.FFmpegError:  # players skip these too
                decoded, has_failed = [], damage.seconds > before
            tag = _TAG.search(bytes(packet)) if kind == "mp3" and not decoded else None
            if tag and last and last.pos + tag.start() > start:
                return int(last.pos + tag.start())
            for frame in decoded:
                time, seconds = due if frame.pts is None else frame.time, frame.samples / frame.sample_rate
                if has_failed or (due is not None and time > due + _JUMP_SECONDS):
                    damage.holes.append(damage.seconds)
                damage.seconds, has_failed = damage.seconds + seconds, False
                due = None if time is None else time + seconds
                yield frame
    except av.FFmpegError:
        if last is None:
            raise
        damage.ending = "it breaks off" * (following < 0)
    if last and following < 0 and not (damage.holes or damage.ending):
        damage.ending = _ending(container, content, start, first, last, damage.seconds - before)
    return following


def _length(container: Any) -> float:
    if (stream := container.streams.best("audio")) is not None and stream.duration:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0.0


def _ending(container: Any, content: mmap.mmap, start: int, first: Any, last: Any, seconds: float) -> str:
    kind, length, end = container.format.name, _length(container), last.pos + last.size
    is_plain = kind in ("wav", "aiff") and last.stream.codec_context.name.startswith("pcm")
    if is_plain and len(content) - end > 4096 and not _NO_SAMPLES.match(content, end):
        return "its header leaves out what comes"
    if kind == "wav" and last.is_corrupt:  # a WAV that was written to a pipe has no size, or nearly the largest
        return "it breaks off" * (0 < int.from_bytes(content[first.pos - 4 : first.pos], "little") < 0x7F000000)
    if seconds + _SLACK_SECONDS >= length:
        return ""
    # FFmpeg may have only estimated the length from the file size. A length from the header stays the same when only
    # the start of the file is opened.
    head = io.BytesIO(content[start : first.pos + min(1 << 16, (end - first.pos) // 2)])
    with suppress(av.FFmpegError), av.open(head, "r", kind.split(",")[0], metadata_errors="ignore") as shortened:
        return "it breaks off" * (_length(shortened) == length)
    return "it breaks off" * ("mp4" in kind)


_CORRELATION_LIMIT = 0.5  # a channel whose correlation with another is below minus this is inverted before averaging
_STRIDE = 13  # the correlation is estimated from every 13th sample
_FADE_FRAMES = 512


def downmixed(blocks: Iterator[tuple[np.ndarray, int]]) -> Iterator[tuple[np.ndarray, int]]:
    """Downmix blocks [frames, channels], matching each channel's polarity to the most similar earlier channel."""
    before = np.zeros(0, np.float32)
    for block, rate_hz in blocks:
        weights, some = np.full(block.shape[1], 1 / block.shape[1], np.float32), block[::_STRIDE].copy()
        levels = np.sqrt((products := some.T @ some).diagonal()) + 1e-12
        for channel, row in enumerate((products / levels / levels[:, None])[1:], start=1):
            if abs(row[like := np.abs(row[:channel]).argmax()]) > _CORRELATION_LIMIT:
                weights[channel] = weights[like] * np.sign(row[like])
        mono = functools.reduce(np.add, map(np.multiply, block.T, weights))
        if len(before) == len(weights) and (before != weights).any():
            start = block[:_FADE_FRAMES]
            mono[: len(start)] += start @ (before - weights) * np.linspace(1, 0, len(start), dtype=np.float32)
        yield mono, rate_hz
        before = weights


# Stream any audio file as mono at one sample rate.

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


# Cut audio of any length into overlapping windows whose frames join without a gap.


class Window(NamedTuple):
    samples: np.ndarray
    kept: slice  # the frames that no other window is closer to


@dataclass(frozen=True)
class Windowing:
    """`frames` and `margin` count a model's frames, or samples if the model gives one vector for a clip."""

    sample_rate_hz: int
    hop_samples: int
    reach_samples: int  # the samples that one frame needs
    gives_frames: bool
    frames: int
    margin: int  # half of the overlap

    @property
    def size_samples(self) -> int:
        return (self.frames - 1) * self.hop_samples + self.reach_samples if self.gives_frames else self.frames

    def cut(self, blocks: Iterator[np.ndarray]) -> Iterator[Window]:
        return self._of_frames(blocks) if self.gives_frames else self._of_clips(blocks)

    def _of_frames(self, blocks: Iterator[np.ndarray]) -> Iterator[Window]:
        step = (self.frames - 2 * self.margin) * self.hop_samples
        for index, (samples, is_last) in enumerate(windows(blocks, self.size_samples, step)):
            if len(samples) < self.reach_samples:
                if index:
                    return
                raise DecodeError(f"too short: one frame needs {self.reach_samples} samples")
            yield Window(samples, slice(self.margin if index else 0, None if is_last else self.frames - self.margin))

    def _of_clips(self, blocks: Iterator[np.ndarray]) -> Iterator[Window]:
        """The last window starts early enough to be as long as the others."""
        step, before = self.frames - 2 * self.margin, np.zeros(0, np.float32)
        for samples, _ in windows(blocks, self.frames, step):
            yield Window(np.concatenate([before, samples])[-self.frames :], slice(None))
            before = samples[:step].copy()

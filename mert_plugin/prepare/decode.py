"""Finding music in a folder, and streaming any of it as mono at one sample rate."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import soundfile
import soxr

T = TypeVar("T")
Blocks = Iterator[tuple[np.ndarray, int]]  # mono float32, and its sample rate

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".w64", ".rf64", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc"),
    *(".m4a", ".mp4", ".aac", ".alac", ".caf", ".au", ".wma", ".wv", ".ape", ".mka", ".webm"),
)
_BLOCK_FRAMES = 1 << 16
_LEAST_RATE_HZ = 1000


class DecodeError(Exception):
    """A file gives no usable audio. The message says why, without naming it."""


def find_audio(folder: Path, on_error: Callable[[OSError], None] | None = None) -> list[Path]:
    """By suffix, in any letter case. Hidden files and folders, such as `._track.mp3`, are no music."""
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, onerror=on_error, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        names = [name for name in files if not name.startswith(".") and Path(name).suffix.lower() in AUDIO_SUFFIXES]
        found += [Path(parent, name) for name in names]
    return sorted(found)


def decode(path: Path, rate_hz: int, consume: Callable[[Iterator[np.ndarray]], T]) -> T:
    """`consume` of the file's blocks. Where soundfile fails, even part way, it is called afresh with PyAV's."""
    if not os.path.isfile(path):
        raise DecodeError("unreadable: not a file")
    try:
        return consume(_resampled(_soundfile_blocks(path), rate_hz))
    except soundfile.SoundFileError:
        import av
    try:
        return consume(_resampled(_av_blocks(path), rate_hz))
    except av.FFmpegError as error:
        raise DecodeError(f"unreadable: {error.strerror}") from None


def _soundfile_blocks(path: Path) -> Blocks:
    with soundfile.SoundFile(os.fsencode(path)) as file:
        # libsndfile stops at the length that it estimates for an MP3.
        if file.format == "MP3" and not _has_frame_count(path):
            raise soundfile.SoundFileError("the length is a guess")
        weights = np.full(file.channels, 1 / file.channels, np.float32)
        count = 0
        while len(block := file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
            count += len(block)
            yield np.einsum("fc,c->f", block, weights), file.samplerate
        if not count:
            raise soundfile.SoundFileError("the header gives no length")


def _has_frame_count(path: Path) -> bool:
    """Whether an MP3 begins with a Xing or Info frame whose byte count is about the file's."""
    with open(path, "rb") as file:
        tag = file.read(10)
        start = 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(tag[6:])) if tag[:3] == b"ID3" else 0
        file.seek(start)
        frame = file.read(64)
    at = max(frame.find(b"Xing"), frame.find(b"Info"))
    return at >= 0 and int.from_bytes(frame[at + 12 : at + 16], "big") > 0.98 * (path.stat().st_size - start)


def _av_blocks(path: Path) -> Blocks:
    import av

    # Only the file itself: a playlist under an audio name could otherwise send FFmpeg to other addresses.
    with av.open(
        f"file:{path.absolute()}", metadata_errors="ignore", options={"protocol_whitelist": "file"}
    ) as container:
        if not container.streams.audio:
            raise DecodeError("unreadable: it has no audio stream")
        form, converter = None, None
        for packet in container.demux(container.streams.audio[0]):
            try:
                frames = packet.decode()
            except av.InvalidDataError:  # a tag or a damaged frame; players skip these too
                continue
            for frame in frames:
                if converter is None or form != (frame.format.name, frame.layout.name, frame.sample_rate):
                    form = (frame.format.name, frame.layout.name, frame.sample_rate)
                    converter = av.AudioResampler(format="flt")
                for converted in converter.resample(frame):
                    yield converted.to_ndarray().reshape(converted.samples, -1).mean(axis=1), frame.sample_rate


def _resampled(blocks: Blocks, rate_hz: int) -> Iterator[np.ndarray]:
    stream, stream_hz, nothing = None, None, np.zeros(0, np.float32)
    for block, block_hz in blocks:
        if not np.isfinite(block).all():
            raise DecodeError("non-finite: it holds NaN or infinite samples")
        if block_hz < _LEAST_RATE_HZ:
            raise DecodeError(f"unreadable: its sample rate is {block_hz} Hz")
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
    """Windows of `size` samples every `hop`, each with whether it is the last. The last may be shorter."""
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

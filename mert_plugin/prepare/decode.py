"""Streaming any audio file as mono at one sample rate, and noticing where it is damaged."""

import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import soundfile
import soxr

from mert_plugin.prepare import ogg

T = TypeVar("T")
Blocks = Iterator[tuple[np.ndarray, int]]  # mono float32, and its sample rate

# Not MP3: libsndfile guesses its length, and its decoder complains on the screen without naming the file.
_SOUNDFILE_MARKS = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"fLaC", b"OggS", b"caff", b".snd")
_NEVER_ZEROS = ("mp1", "mp2", "mp3", "aac", "ac3", "flac")  # even their silence has headers
_ZEROS = bytes(4096)
_BLOCK_FRAMES = 1 << 16
_LEAST_RATE_HZ = 1000
_SLACK_SECONDS = 0.25  # between a header's length and the true one


class DecodeError(Exception):
    """A file gives no usable audio. The message says why, without naming it."""


@dataclass
class Damage:
    """What decoding has shown so far. Times are seconds of decoded audio."""

    seconds: float = 0.0
    holes: list[float] = field(default_factory=list)  # where what follows does not continue what came before
    is_cut_short: bool = False

    def __str__(self) -> str:
        parts = [f"it has a hole at {self.holes[0]:.1f} s"] if self.holes else []
        parts += [f"it breaks off after {self.seconds:.1f} s"] if self.is_cut_short else []
        return f"damaged: {', and '.join(parts)}" if parts else ""


def decode(path: Path, rate_hz: int, consume: Callable[[Iterator[np.ndarray]], T], damage: Damage | None = None) -> T:
    """`consume` of the file's blocks. Where soundfile fails, even part way, it is called afresh with PyAV's."""
    found = damage or Damage()

    def counted(blocks: Callable[[Path, Damage], Blocks]) -> Blocks:
        vars(found).update(vars(Damage()))
        for block, block_hz in blocks(path, found):
            found.seconds += len(block) / block_hz
            yield block, block_hz

    if not os.path.isfile(path):
        raise DecodeError("unreadable: not a file")
    try:
        return consume(_resampled(counted(_soundfile_blocks), rate_hz))
    except soundfile.SoundFileError:
        import av
    try:
        return consume(_resampled(counted(_av_blocks), rate_hz))
    except av.FFmpegError as error:
        raise DecodeError(f"unreadable: {error.strerror}") from None


def _soundfile_blocks(path: Path, damage: Damage) -> Blocks:
    try:
        with open(path, "rb") as file:
            if (mark := file.read(4)) not in _SOUNDFILE_MARKS:
                raise soundfile.SoundFileError("left to PyAV")
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise DecodeError(f"unreadable: {error.strerror}") from None
    with content:
        links = ogg.links(content) if mark == b"OggS" else []
        for link in links:
            with soundfile.SoundFile(ogg.Stretch(content, link) if links[1:] else os.fsencode(path)) as sound:
                rate_hz = 48_000 if sound.subtype == "OPUS" else sound.samplerate
                damage.holes += [damage.seconds + samples / rate_hz for samples in link.holes]
                damage.is_cut_short = not link.is_whole
                yield from _read(sound)
    if not links:
        with soundfile.SoundFile(os.fsencode(path)) as sound:
            sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info)
            damage.is_cut_short = sizes is not None and int(sizes[2]) + 64 < int(sizes[1]) < 0x7F000000  # or streamed
            blocks = _read(sound)
            yield from blocks if sound.format == "FLAC" else _watching_for_zeros(blocks, damage)
            damage.is_cut_short |= damage.seconds + _SLACK_SECONDS < sound.frames / sound.samplerate < 1e7


def _read(sound: soundfile.SoundFile) -> Blocks:
    weights, count = np.full(sound.channels, 1 / sound.channels, np.float32), 0
    while len(block := sound.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
        count += len(block)
        yield np.einsum("fc,c->f", block, weights), sound.samplerate
    if not count:
        raise soundfile.SoundFileError("the header gives no length")


def _watching_for_zeros(blocks: Blocks, damage: Damage) -> Blocks:
    """In plain samples, a part that was never downloaded is sound that turns into long, exact silence at once."""
    loud_until, in_hole = None, False
    for block, rate_hz in blocks:
        if block[-1] or block.any():
            damage.holes += [damage.seconds + int(np.argmax(block != 0)) / rate_hz] if in_hole else []
            end, in_hole = len(block) - int(np.argmax(block[::-1] != 0)), False
            loud_until = damage.seconds + end / rate_hz if block[max(0, end - 64) : end].std() > 0.01 else None
        elif loud_until is not None and len(block) == _BLOCK_FRAMES:
            damage.holes.append(loud_until)
            loud_until, in_hole = None, True
        yield block, rate_hz


def _promised_seconds(container: Any, path: Path) -> float:
    """0 where the length is only estimated from the size of the file."""
    stream, kind = container.streams.audio[0], container.format.name
    if kind == "mp3":
        with open(path, "rb") as file:
            tag = file.read(10)
            file.seek(10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(tag[6:])) if tag[:3] == b"ID3" else 0)
            kind = "counted" if re.search(b"Xing|Info|VBRI", file.read(64)) else kind
    is_exact = kind in ("counted", "flac", "tta", "wv", "ape") or "mp4" in kind
    if is_exact and stream.duration:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / 1e6 if "matroska" in kind and len(container.streams) == 1 else 0.0


def _av_blocks(path: Path, damage: Damage) -> Blocks:
    import av

    # Only the file itself: a playlist under an audio name could otherwise send FFmpeg to other addresses.
    options = {"protocol_whitelist": "file"}
    with av.open(f"file:{path.absolute()}", metadata_errors="ignore", options=options) as container:
        if not container.streams.audio:
            raise DecodeError("unreadable: it has no audio stream")
        stream, form, converter, due, has_failed = container.streams.audio[0], None, None, None, False
        promised = _promised_seconds(container, path)
        for packet in container.demux(stream):
            content = bytes(packet)
            is_tag = any(mark in content for mark in (b"ID3", b"TAG"))
            is_zeroed = stream.codec_context.name.startswith(_NEVER_ZEROS) and _ZEROS in content and not is_tag
            try:
                frames = packet.decode()
            except av.FFmpegError:  # players skip these too
                frames, has_failed = [], has_failed or (not is_tag and damage.seconds > 0)
            for frame in frames:
                if has_failed or (due is not None and frame.time is not None and frame.time > due + 0.1):
                    damage.holes.append(damage.seconds)
                has_failed, due = False, None if frame.time is None else frame.time + frame.samples / frame.sample_rate
                if converter is None or form != (frame.format.name, frame.layout.name, frame.sample_rate):
                    form = (frame.format.name, frame.layout.name, frame.sample_rate)
                    converter = av.AudioResampler(format="flt")
                for converted in converter.resample(frame):
                    yield converted.to_ndarray().reshape(converted.samples, -1).mean(axis=1), frame.sample_rate
            damage.holes += [damage.seconds] * is_zeroed
        damage.is_cut_short = damage.seconds + _SLACK_SECONDS < promised and not damage.holes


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

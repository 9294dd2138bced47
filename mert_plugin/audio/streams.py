"""Decode a file's frames with FFmpeg, and detect damage such as gaps and truncation."""

import io
import math
import mmap
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av

from mert_plugin.config.options.task import SAMPLE_RATE_HZ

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

"""The pages of an Ogg file. libsndfile stops after the first stream of a chain, and steps over holes in silence."""

import io
import mmap
import struct
from dataclasses import dataclass, field
from typing import Any

_HEADER = struct.Struct("<4sxBq12xB")  # capture pattern, flags, samples so far, number of lacing values
_BEGINS, _ENDS = 2, 4


@dataclass
class Link:
    """One stream of a chain."""

    start: int
    end: int
    is_whole: bool = False  # it has its last page
    holes: list[int] = field(default_factory=list)  # the samples before each


def links(content: mmap.mmap) -> list[Link]:
    found: list[Link] = []
    at, samples, follows_a_beginning = 0, 0, False
    while 0 <= at <= len(content) - _HEADER.size:
        _, flags, position, lacings = _HEADER.unpack_from(content, at)
        body = at + _HEADER.size + lacings
        end = body + sum(content[at + _HEADER.size : body])
        if not found or (flags & _BEGINS and not follows_a_beginning):  # streams that play together begin together
            found.append(Link(at, end))
        link, follows_a_beginning = found[-1], bool(flags & _BEGINS)
        link.end, link.is_whole = min(end, len(content)), bool(flags & _ENDS) and end <= len(content)
        if (at := content.find(b"OggS", end if content[end : end + 4] == b"OggS" else body)) not in (end, -1):
            link.holes += [] if content[at + 5 : at + 6] == bytes([_BEGINS]) else [samples]
        samples = max(position, 0) or samples
    return found


class Stretch(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, content: mmap.mmap, link: Link) -> None:
        self._content, self._link, self._at = content, link, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._link.end - self._link.start)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        start = self._link.start + self._at
        part = self._content[start : min(start + len(buffer), self._link.end)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)

"""One track of a corpus, as its catalog describes it, and the names of its segments."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mert_plugin.config.task import SAMPLE_RATE_HZ

CODEC_SUFFIXES = {"flac": ".flac", "pcm": ".wav"}  # both hold the same 16-bit samples

# The states of a track.
PRESENT = "present"
DUPLICATE = "duplicate"  # has exactly the samples of a present track, and shares its segments
UNUSABLE = "unusable"  # gives no segments
ARCHIVE = "archive"  # stands for an archive itself, and shows that all its members were read
MISSING = "missing"  # its source is gone, and it stays in the manifests
REPLACED = "replaced"  # no longer used, though its segments are still there
FORMER = "former"  # only its name, digests, fingerprint and split are remembered
SUITE = "suite"  # a clip of a suite that --exclude has named

IN_SOURCE = (PRESENT, DUPLICATE, UNUSABLE, ARCHIVE)  # its source file was there at the last `mert prepare`
IN_CORPUS = (PRESENT, MISSING)
KNOWN = (*IN_SOURCE, MISSING, REPLACED)  # the catalog has all that was found out about its source file


@dataclass(frozen=True)
class Track:
    source: str  # relative to SOURCE; a member of an archive is ARCHIVE/MEMBER
    stamp: list[Any]  # size and times of the source file, which tell when to read it again
    segments: list[Any] = field(default_factory=list)  # PLACE/NUMBER.SUFFIX and the samples of each
    silent_segments: int = 0
    content: str = ""  # digest of the samples of its segments
    left_out: str | None = None  # why it gives no segments
    file: str = ""  # digest of the source's bytes
    cutting: list[float] = field(default_factory=list)
    damage: str = ""
    unit: str = ""  # the source file: the archive for a member, and otherwise the same as `source`
    codec: str = ""
    artist: str | None = None  # None: the tags have not been read
    is_in_doubt: bool = False  # the next run reads it again
    fingerprint: str | None = None  # FILE:OFFSET:LENGTH; empty if the audio has none; None if not yet computed
    members: int = 0  # of an archive: how many of its members have a row
    others: dict[str, int] = field(default_factory=dict)  # of an archive: members that are not audio, by suffix
    quality: list[int] = field(default_factory=list)  # of its source file; empty before format 4
    state: str = PRESENT
    split: str = ""
    omitted: str = ""  # keeps a usable track out of the manifests: "copy", "excluded", "conflict" or "group"
    reason: str = ""  # the same in words
    copy_of: str = ""  # `content` of the track that is the same recording
    id: int = field(default=0, compare=False)  # its row in an open catalog

    @property
    def place(self) -> str:
        return place_of(self.segments)

    @property
    def samples(self) -> int:
        return sum(samples for _, samples in self.segments)

    @property
    def seconds(self) -> float:
        return self.samples / SAMPLE_RATE_HZ

    @property
    def is_in_manifests(self) -> bool:
        return self.state in IN_CORPUS and not self.omitted

    @property
    def digests(self) -> list[str]:
        """The digests that tell this track from other music."""
        return [each for each in (self.content if self.segments else "", self.file) if each]


def place_of(segments: list[Any]) -> str:
    """The folder or the pack that holds a track's segments. Empty if it has none."""
    return segments[0][0].rpartition("/")[0] if segments else ""


def segment_name(place: str, number: int, codec: str) -> str:
    return f"{place}/{number:05d}{CODEC_SUFFIXES[codec]}"


def segment_number(name: str) -> int:
    return int(name.rpartition("/")[2].partition(".")[0])


class IdSet:
    """A set of the ids of tracks, or of the positions of source files. It takes one byte for each number."""

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        self._flags = bytearray()
        self.update(numbers)

    def add(self, number: int) -> None:
        if number >= len(self._flags):
            self._flags += bytes(number + 1 - len(self._flags))
        self._flags[number] = True

    def update(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.add(number)

    def remove(self, number: int) -> None:
        self._flags[number] = False

    def __contains__(self, number: int) -> bool:
        return number < len(self._flags) and bool(self._flags[number])

    def __len__(self) -> int:
        return self._flags.count(True)

    def __iter__(self) -> Iterator[int]:
        """In ascending order."""
        return map(int, np.flatnonzero(self._flags))

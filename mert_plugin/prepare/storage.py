"""What differs between the kinds of corpus: where a segment and its labels are stored.

`pipeline` does the same for every kind. A new kind is a `Storage`, with the `Labelling` that it returns.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError
from mert_plugin.core.parallel import RankInfo
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.catalog_header import Header, Published
from mert_plugin.data.tracks import Track, segment_number
from mert_plugin.dsp.clips import ClipError, decode_into
from mert_plugin.prepare.destination import Destination

CodeCounts = dict[str, list[int]]  # for each label set of a teacher, how often each code occurs
# Takes some clips and their number. Gives each with its codes [sets, labels], in another order.
Encode = Callable[[Iterable[Any], int], Iterator[tuple[Any, np.ndarray]]]


class ClipAudio(Protocol):
    """A clip in a file or in a pack."""

    @property
    def samples(self) -> int: ...

    def read(self, start: int, samples: int) -> np.ndarray: ...


class TrainingClips(NamedTuple):
    """The clips on which a teacher is fitted."""

    count: int  # type: ignore[assignment]
    clip: Callable[[int], ClipAudio]


class Labelling(Protocol):
    """Stores one teacher's codes for all clips. Readers see them only once the corpus is published."""

    name: str
    training: TrainingClips
    counts: CodeCounts

    def is_current(self, identity: str | None) -> bool:
        """Whether all clips have labels from the teacher with this identity; with None, from whichever it was.

        If so, nothing else is called.
        """

    def begin(self, identity: str, codebooks: dict[str, int]) -> None: ...

    def write(self, rank: int, encode: Encode) -> None:
        """Stores the codes of those clips of a rank's share that have none."""

    def end(self) -> None: ...


class Storage(ABC):
    """The segments of a corpus, published or not. `old` is the state that this run began from."""

    whole_places: Collection[str] = ()  # the places that are known to have all their segments

    def __init__(self, destination: Destination, old: Published, catalog: Catalog, share: RankInfo) -> None:
        self._destination, self._old, self._catalog, self._share = destination, old, catalog, share

    # Reading segments.

    @abstractmethod
    def existing(self, segments: list[Any]) -> list[Any]:
        """Those segments of a track that are still there."""

    @abstractmethod
    def contents(self, track: Track) -> Iterator[bytes]:
        """The FLAC or WAV file of each segment."""

    def is_whole(self, track: Track) -> bool:
        return len(self.existing(track.segments)) == len(track.segments)

    def samples(self, track: Track) -> Iterator[np.ndarray]:
        """The audio of a track, with silence in place of the segments that were left out or cannot be decoded."""
        expected, length = None, track.segments[0][1]
        for (name, samples), content in zip(track.segments, self.contents(track)):
            number, audio = segment_number(name), np.zeros(samples, np.float32)
            yield from (np.zeros(length, np.float32) for _ in range(number if expected is None else expected, number))
            with suppress(ClipError):  # `mert check` names it
                decode_into(audio, io.BytesIO(content), 0, SAMPLE_RATE_HZ)
            yield audio
            expected = number + 1

    # Storing new segments.

    @abstractmethod
    def put(self, track: Track, folder: Path) -> Track:
        """Moves the segments out of a scratch folder, and returns the track with their final names."""

    @abstractmethod
    def should_flush(self) -> bool: ...

    @abstractmethod
    def flush(self) -> Any:
        """After this, all segments that were put are in the store. Returns a receipt for them, which fits into JSON."""

    @abstractmethod
    def accept(self, receipt: Any) -> bool:
        """Takes over what a killed run or another rank has flushed. Returns whether it can be used."""

    def discard(self) -> None:  # noqa: B027
        """Drops whatever has been put and not flushed."""

    # Publishing. The methods are called in this order.

    @abstractmethod
    def arrange(self, settings: Header, prune: bool) -> Iterable[str]:
        """Lays out the splits, now that the catalog is final. Returns the teachers whose labels it holds."""

    @abstractmethod
    def labelling(self, teacher: str) -> Labelling:
        """`publish` includes its labels."""

    @abstractmethod
    def publish(self, header: Header, report: Path | None, prune: bool) -> bool:
        """Makes the new state the corpus, all at one moment. Returns False if it was that already."""

    @abstractmethod
    def clean_up(self, prune: bool) -> None:
        """Removes what the published corpus no longer needs; with `prune`, unused audio too."""


def lost_audio(what: str) -> UserError:
    return UserError(f"{what}. Run `mert prepare SOURCE DATA`, which cuts such tracks again.")

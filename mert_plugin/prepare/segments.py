"""Storing the segments of a corpus, in folders or in packs."""

import hashlib
import io
import itertools
import os
import re
import shutil
import time
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import read_json, write_json
from mert_plugin.core.stores import Store
from mert_plugin.data import packs
from mert_plugin.data.catalog import Catalog, Track, is_pack, segment_name, segment_number
from mert_plugin.data.generations import PACKS, Generation, Pack
from mert_plugin.data.packs import PackReader
from mert_plugin.dsp.clips import ClipError, decode_into
from mert_plugin.prepare.destination import Destination
from mert_plugin.prepare.library import AUDIO_FOLDER

# The segments that a corpus has, in folders or in packs, whether they are published or not.


class SegmentStore:
    def __init__(self, destination: Destination, generation: Generation | None) -> None:
        self._store, self._audio = destination.store, f"{destination.location}/{AUDIO_FOLDER}"
        self._sizes: dict[str, int] = {}
        self.packs: dict[str, Pack] = {}  # by file; only those that are whole
        self.open_pack = ""  # the file of the pack that is being written
        self.look_again()
        for pack in generation.packs if generation else ():
            self.adopt(pack)

    def look_again(self) -> None:
        self._sizes = {entry.name: entry.size for entry in self._store.list(PACKS)}
        self.packs = {file: pack for file, pack in self.packs.items() if self._sizes.get(file) == pack.size}

    def adopt(self, pack: Pack) -> bool:
        """Takes note of a pack, and returns whether it is in the store."""
        if pack.file not in self._sizes and (entry := self._store.stat(pack.file)):
            self._sizes[pack.file] = entry.size
        if is_whole := self._sizes.get(pack.file) == pack.size:
            self.packs[pack.file] = pack
        return is_whole

    def existing(self, segments: list[Any]) -> list[Any]:
        """Those segments of a track that are still there."""
        place = segments[0][0].rpartition("/")[0] if segments else ""
        if not place or is_pack(place):
            return segments if place in self.packs or place == self.open_pack else []
        try:
            names = set(os.listdir(f"{self._audio}/{place}"))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [segment for segment in segments if segment[0].rpartition("/")[2] in names]

    def is_whole(self, track: Track) -> bool:
        return len(self.existing(track.segments)) == len(track.segments)

    def reader(self, place: str) -> PackReader:
        if place not in self.packs:
            raise self._lost(f"{self._store.location / place} is missing or cut short")
        return PackReader(self._store, self.packs[place], SAMPLE_RATE_HZ)

    def contents(self, track: Track) -> Iterator[bytes]:
        """The FLAC or WAV file of each segment."""
        for name, _ in track.segments:
            if is_pack(track.place):
                reader = self.reader(track.place)
                yield reader.content(reader.row(segment_number(name)))
                continue
            try:
                yield self._store.read(f"{AUDIO_FOLDER}/{name}")
            except FileNotFoundError:
                raise self._lost(f"{self._audio}/{name} is missing") from None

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

    @staticmethod
    def _lost(what: str) -> UserError:
        return UserError(f"{what}. Run `mert prepare SOURCE DATA`, which cuts such tracks again.")


# Giving new segments their place in the corpus: a folder for each track, or a pack for many.

_NOTE_SECONDS = 10  # the most work on an unpacked corpus that a kill can cost
_MOST_PACK_TRACKS = 50_000


class SegmentWriter(Protocol):
    def put(self, track: Track, folder: Path) -> Track:
        """Moves the segments out of `folder`, and returns the track with their final names."""

    def is_full(self) -> bool:
        """Whether it is time to call `finish`."""

    def finish(self) -> Pack | None:
        """After this, all segments that were put are in the store."""


def track_folder(source: str) -> str:
    """A name that is safe in a manifest, and differs for `a.mp3`, `a.flac` and `A.mp3` on any file system."""
    digest = hashlib.sha256(source.encode("utf-8", "surrogateescape")).hexdigest()
    plain = unicodedata.normalize("NFKD", Path(source).stem).encode("ascii", "ignore").decode()
    return f"{digest[:2]}/{re.sub(r'[^A-Za-z0-9]+', '_', plain).strip('_')[:48] or 'track'}-{digest[2:14]}"


class FolderSegmentWriter:
    """A track's folder appears whole, and never changes afterwards."""

    def __init__(self, audio: Path, record: Catalog, storeroom: SegmentStore) -> None:
        self._audio, self._record, self._storeroom, self._began = audio, record, storeroom, time.monotonic()

    def put(self, track: Track, folder: Path) -> Track:
        label = {"source": track.source, "content": track.content, "segments": track.segments}
        write_json(folder / "track.json", label)
        first = track_folder(track.source)
        for place in itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2))):
            segments = [[segment_name(place, segment_number(name), track.codec), n] for name, n in track.segments]
            placed, target = replace(track, segments=segments), self._audio / place
            if target.exists():
                with suppress(UserError):  # a run that was killed may have stored these very segments
                    if read_json(target / "track.json") == label and self._storeroom.is_whole(placed):
                        shutil.rmtree(folder)
                        break
            elif not self._record.having("place", place):
                target.parent.mkdir(parents=True, exist_ok=True)
                folder.rename(target)
                break
        return placed

    def is_full(self) -> bool:
        return time.monotonic() - self._began > _NOTE_SECONDS

    def finish(self) -> None:
        self._began = time.monotonic()


class PackSegmentWriter:
    def __init__(self, store: Store, storeroom: SegmentStore, work: Path) -> None:
        self._store, self._storeroom, self._work = store, storeroom, work
        self._writer: packs.PackWriter | None = None
        self._tracks = 0

    def put(self, track: Track, folder: Path) -> Track:
        track = self.put_contents(track, ((folder / name).read_bytes() for name, _ in track.segments))
        shutil.rmtree(folder)
        return track

    def put_contents(self, track: Track, contents: Iterable[bytes]) -> Track:
        if self._writer is None:
            self._writer, self._tracks = packs.PackWriter(self._store, self._work), 0
            self._storeroom.open_pack = f"{PACKS}/{self._writer.id}.zip"
        stem = f"{self._tracks:05d}-{os.path.basename(track_folder(track.source))}"
        members = [segment_name(stem, segment_number(name), track.codec) for name, _ in track.segments]
        placed = self._writer.add_track(map(packs.PackedSegment, members, contents, (n for _, n in track.segments)))
        self._tracks += 1
        return in_pack(track, self._storeroom.open_pack, placed.first)

    def is_full(self) -> bool:
        return self._writer is not None and (self._writer.size >= packs.PACK_BYTES or self._tracks >= _MOST_PACK_TRACKS)

    def finish(self) -> Pack | None:
        if self._writer is None:
            return None
        pack, self._writer = self._writer.finish(), None
        self._storeroom.adopt(pack)
        return pack

    def discard(self) -> None:
        if self._writer is not None:
            self._writer.discard()


def in_pack(track: Track, place: str, first: int) -> Track:
    segments = [[segment_name(place, first + n, track.codec), samples] for n, (_, samples) in enumerate(track.segments)]
    return replace(track, segments=segments)

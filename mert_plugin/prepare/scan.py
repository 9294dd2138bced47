"""Finding which source files are new or changed, and cutting them.

Finished work is noted in `.cuts/`, so that a killed run continues, and so that one rank can collect the work of all.
"""

import base64
import hashlib
import io
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import soundfile
from tqdm import tqdm

from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.files import digest, file_digest
from mert_plugin.core.parallel import RankInfo, batches, in_threads
from mert_plugin.data.catalog import Catalog
from mert_plugin.data.catalog_header import CORPUS_FORMAT, Cutting, Header
from mert_plugin.data.tracks import ARCHIVE, CODEC_SUFFIXES, KNOWN, PRESENT, UNUSABLE, IdSet, Track, segment_name
from mert_plugin.dsp.decoding import Damage, DecodeError, decode, quality_of, resampled, soundfile_blocks, windows
from mert_plugin.dsp.fingerprints import Fingerprinter
from mert_plugin.prepare.archives import ArchiveError
from mert_plugin.prepare.destination import CUTS_FOLDER, Destination
from mert_plugin.prepare.sources import Item, Listing, SourceReader
from mert_plugin.prepare.storage import Storage

OGG_SUFFIXES = (".ogg", ".oga", ".opus")
_NOTES_FOLDER = f"{CUTS_FOLDER}/notes"
_MOST_NOTED = 50_000
_SILENCE_RMS = 1e-4  # -80 dBFS, about three steps of 16-bit audio
_FULL_SCALE = 32767
_HOLE_MARGIN_SECONDS = 0.5


class Cut(NamedTuple):
    track: Track
    folder: Path | None = None  # holds new segments, which have no place in the corpus yet
    fingerprint: bytes = b""


class Cutter:
    """Cuts one audio file into segments, in a scratch folder."""

    def __init__(self, cutting: Cutting, codec: str, scratch: Path) -> None:
        self._cutting, self._codec, self._scratch = cutting, codec, scratch

    def cut(self, path: Path, track: Track) -> Cut:
        """Fills in `track`, which has only its name and stamp so far."""
        damage, printer = Damage(), Fingerprinter(SAMPLE_RATE_HZ)
        try:
            cut = decode(
                path, SAMPLE_RATE_HZ, lambda blocks: self._write(track, printer.through(blocks), damage), damage
            )
        except DecodeError as error:
            return Cut(replace(track, left_out=str(error), state=UNUSABLE))
        if cut.folder is None:
            return cut
        return Cut(replace(cut.track, quality=quality_of(path)), cut.folder, printer.finish().to_bytes())

    def as_libsndfile_cuts(self, path: Path, track: Track) -> Track | None:
        """Older corpora hold Ogg tracks as libsndfile decodes them, whose samples are not quite FFmpeg's."""
        blocks = ((block.mean(axis=1), rate_hz) for block, rate_hz in soundfile_blocks(path))
        with suppress(soundfile.SoundFileError, DecodeError):
            other, folder, _ = self._write(track, resampled(blocks, SAMPLE_RATE_HZ), Damage())
            if folder:
                shutil.rmtree(folder)
                return other if abs(other.seconds - track.seconds) < 2 else None
        return None

    def _write(self, track: Track, blocks: Iterator[np.ndarray], damage: Damage) -> Cut:
        (folder := self._scratch / uuid.uuid4().hex).mkdir()
        segments: dict[int, list[Any]] = {}
        try:
            content, silent, total = self._write_segments(blocks, folder, segments)
        except BaseException:
            shutil.rmtree(folder)
            raise
        length, margins = self._cutting.segment_seconds, (-_HOLE_MARGIN_SECONDS, 0, _HOLE_MARGIN_SECONDS)
        for number in {int((hole + margin) // length) for hole in damage.holes for margin in margins} & set(segments):
            (folder / segments.pop(number)[0]).unlink()
        track = replace(track, silent_segments=silent, content=content, damage=str(damage))
        if segments:
            return Cut(replace(track, segments=list(segments.values()), codec=self._codec), folder)
        folder.rmdir()
        short = f"too short: {total / SAMPLE_RATE_HZ:.2f} s, and --min-seconds is {self._cutting.min_seconds:g}"
        return Cut(replace(track, left_out=str(damage) or ("silent" if silent else short), state=UNUSABLE))

    def _write_segments(
        self, blocks: Iterator[np.ndarray], folder: Path, segments: dict[int, list[Any]]
    ) -> tuple[str, int, int]:
        """Returns the digest of the samples that were kept, the number of silent segments, and the track's samples."""
        size, content, silent, total = round(self._cutting.segment_seconds * SAMPLE_RATE_HZ), hashlib.sha256(), 0, 0
        for number, (segment, _) in enumerate(windows(blocks, size, size)):
            total += len(segment)
            if len(segment) < self._cutting.min_seconds * SAMPLE_RATE_HZ:
                continue
            # Resampling can overshoot full scale: turn such a segment down rather than clip it.
            segment = segment / max(1.0, float(np.abs(segment).max()) * 32768 / (_FULL_SCALE - 1))
            if segment.std() < _SILENCE_RMS:
                silent += 1
                continue
            pcm = np.rint(segment * 32768).astype(np.int16)
            content.update(pcm.data)
            encoded = io.BytesIO()  # written by Python, so that a full disk is not taken for a bad track
            soundfile.write(encoded, pcm, SAMPLE_RATE_HZ, "PCM_16", format=CODEC_SUFFIXES[self._codec][1:])
            (folder / (name := segment_name(".", number, self._codec))).write_bytes(encoded.getbuffer())
            segments[number] = [name, len(pcm)]
        return content.hexdigest()[:16], silent, total


class TrackIdentifier:
    """Recognises a source file by its bytes or its samples, so that only new samples are stored. It is thread-safe."""

    def __init__(
        self, catalog: Catalog, settings: Header, reader: SourceReader, is_whole: Callable[[Track], bool], scratch: Path
    ) -> None:
        self._catalog, self._settings, self._reader, self._is_whole = catalog, settings, reader, is_whole
        self._cutter = Cutter(settings.cutting, settings.codec, scratch)
        self._cutting = list(astuple(settings.cutting))
        self._older_oggs = set(settings.older_ogg_seconds)

    def identify(self, item: Item) -> Cut:
        bare = Track(item.source, item.file.stamp, cutting=self._cutting, unit=item.file.name)
        if item.problem or item.is_archive:
            state = ARCHIVE if item.is_archive else UNUSABLE
            problem = item.problem or None
            return Cut(replace(bare, state=state, left_out=problem, is_in_doubt=item.is_transient, others=item.others))
        try:
            with self._reader.opened(item) as path:
                cut = self._identify_file(path, bare)
                if self._settings.group_by == "artist" and cut.track.segments:
                    cut = cut._replace(track=replace(cut.track, artist=item.artist or _artist_tag(path)))
                return cut
        except ArchiveError as error:
            return Cut(replace(bare, state=UNUSABLE, left_out=str(error), is_in_doubt=True))

    def _identify_file(self, path: Path, bare: Track) -> Cut:
        try:
            path.stat()
            bare = replace(bare, file=file_digest(path) if path.is_file() else "")
        except OSError as error:
            raise ArchiveError(f"unreadable: {error.strerror}") from None
        if same := self._with_bytes_of(bare):
            state = PRESENT if same.segments else UNUSABLE
            own = {"source": bare.source, "unit": bare.unit, "stamp": bare.stamp, "file": bare.file}
            return Cut(replace(same, **own, state=state, artist=None))  # type: ignore[arg-type]
        cut = self._cutter.cut(path, bare)
        if cut.folder and (same := self.with_samples_of(cut.track) or self._cut_by_libsndfile(path, cut.track)):
            shutil.rmtree(cut.folder)
            return Cut(replace(cut.track, segments=same.segments, content=same.content), None, cut.fingerprint)
        return cut

    def _is_usable(self, track: Track) -> bool:
        return track.state in KNOWN and track.codec in ("", self._settings.codec) and self._is_whole(track)

    def _with_bytes_of(self, bare: Track) -> Track | None:
        unhashed = [track for track in self._catalog.named(bare.source) if not track.file]  # from format 1
        known = [track for track in unhashed if track.segments and track.stamp == bare.stamp[:2]]
        known += [track for track in self._catalog.with_file_digest(bare.file) if not track.is_in_doubt]
        return next((track for track in known if track.cutting == self._cutting and self._is_usable(track)), None)

    def with_samples_of(self, track: Track, known: list[Track] | None = None) -> Track | None:
        """A track whose stored segments have the same samples, from `known` or from the catalog."""
        lengths = [samples for _, samples in track.segments]
        known = self._catalog.with_content(track.content) if known is None else known
        known = [other for other in known if [samples for _, samples in other.segments] == lengths]
        return next(filter(self._is_usable, known), None)

    def _cut_by_libsndfile(self, path: Path, track: Track) -> Track | None:
        seconds = track.samples // SAMPLE_RATE_HZ
        is_ogg = track.source.lower().endswith(OGG_SUFFIXES)
        if not is_ogg or self._older_oggs.isdisjoint(range(seconds - 1, seconds + 2)):
            return None
        other = self._cutter.as_libsndfile_cuts(path, track)
        return other and self.with_samples_of(other)


def _artist_tag(path: Path) -> str:
    """Empty if the file has no such tag."""
    options = {"protocol_whitelist": "file"}
    with suppress(av.FFmpegError, OSError), av.open(f"file:{path}", metadata_errors="ignore", options=options) as file:
        places = (file.metadata, *(stream.metadata for stream in file.streams.audio))  # Ogg has its tags in the stream
        tags = {key.lower(): value for place in places for key, value in place.items()}
        return str(tags.get("artist") or tags.get("album_artist") or "")
    return ""


class Scan:
    """Works on the files of one `share`. It adds their tracks to `catalog.found`, and changes no other tracks."""

    def __init__(
        self,
        destination: Destination,
        catalog: Catalog,
        listing: Listing,
        storage: Storage,
        settings: Header,
        share: RankInfo,
        rereads_archives: bool,
    ) -> None:
        """`rereads_archives` is for a corpus of an earlier release, which could overlook members."""
        self._destination, self._catalog, self._storage = destination, catalog, storage
        self.listing, self._found, self._settings, self._share = listing, catalog.found, settings, share
        self._key = digest(CORPUS_FORMAT, settings.cutting, settings.codec, settings.group_by == "artist")
        self.pending = self._find_pending(rereads_archives)  # the positions of the files that have to be read
        self.notes = [entry.name for entry in destination.store.list(_NOTES_FOLDER)]  # of no use once it is published
        for note in self.notes:
            self._read_note(note)

    def _find_pending(self, rereads_archives: bool) -> IdSet:
        """The files that the catalog does not have as they are now, or whose segments are gone."""
        files, storage, share = self.listing.files, self._storage, self._share
        self.listing.add_stamps(positions := self.listing.share(share.rank, share.ranks), share.threads)
        pending = IdSet(files.new_or_changed(positions, self._settings, rereads_archives))

        def broken(tracks: list[tuple[int, list[Any]]]) -> list[int]:
            return [position for position, segments in tracks if storage.existing(segments) != segments]

        unchecked = batches(files.segments_outside(storage.whole_places, positions), 256)
        for some in in_threads(broken, unchecked, share.threads, ahead=2):
            pending.update(some)
        return pending

    def _read_note(self, name: str) -> None:
        match = re.fullmatch(rf".*/{self._key}-(\d+)-of-(\d+)-\w+\.jsonl", name)
        if not match or (int(match[2]) == self._share.ranks and int(match[1]) != self._share.rank):
            return
        try:
            receipt, *lines = map(json.loads, self._destination.store.read(name).splitlines())
        except (FileNotFoundError, ValueError):  # its tracks are cut again
            return
        for fields, fingerprint in lines if self._storage.accept(receipt) else ():
            track = Track(**fields)
            is_pending = self.listing.files.position_of(track.unit, track.stamp) in self.pending
            if is_pending and not self._is_done(track.source) and self._storage.is_whole(track):
                self._found.add(track, base64.b64decode(fingerprint))

    def _write_note(self, lines: list[bytes]) -> None:
        receipt = self._storage.flush()
        if lines:
            name = f"{self._key}-{self._share.rank}-of-{self._share.ranks}-{uuid.uuid4().hex}.jsonl"
            self.notes.append(f"{_NOTES_FOLDER}/{name}")
            self._destination.store.write(self.notes[-1], b"\n".join([json.dumps(receipt).encode(), *lines]))
            lines.clear()

    def _is_done(self, source: str) -> bool:
        return bool(self._found.named(source))

    def _is_complete(self, file: str) -> bool:
        """An archive is complete only if no note on one of its members has been lost."""
        for own in self._found.named(file)[:1]:
            if self._found.count_from(file) == own.members + 1:
                return True
            self._found.delete(own)
        return False

    def _items(self, reader: SourceReader) -> Iterator[Item]:
        for file in (self.listing[position] for position in self.pending):
            if not self._is_complete(file.name):
                yield from reader.items(file, self._is_done)

    def cut(self, work: Path) -> None:
        """`work` is an empty folder, from which files can be renamed into a local corpus."""
        settings, storage, lines = self._settings, self._storage, list[bytes]()
        reader = SourceReader(self.listing.store, self._destination.new_scratch(), settings.group_by == "artist")
        identifier = TrackIdentifier(self._catalog, settings, reader, storage.is_whole, work)
        try:
            with (
                tqdm(desc="Cutting", total=len(self.pending), unit="file", mininterval=1, delay=1) as bar,
                closing(in_threads(identifier.identify, self._items(reader), self._share.threads, ahead=4)) as cuts,
            ):
                for cut in cuts:
                    self._found.add(track := self._stored(cut, identifier), cut.fingerprint)
                    bar.update(track.source == track.unit)
                    if not track.is_in_doubt:
                        lines.append(json.dumps([vars(track), base64.b64encode(cut.fingerprint).decode()]).encode())
                    if storage.should_flush() or len(lines) >= _MOST_NOTED:
                        self._write_note(lines)
                self._write_note(lines)
        finally:
            storage.discard()

    def _stored(self, cut: Cut, identifier: TrackIdentifier) -> Track:
        track = cut.track
        if track.state == ARCHIVE:
            return replace(track, members=self._found.count_from(track.unit))
        if cut.folder is None:
            return track
        if same := identifier.with_samples_of(track, self._found.first_with_segments(track.content)):
            shutil.rmtree(cut.folder)
            return replace(track, segments=same.segments)
        return self._storage.put(track, cut.folder)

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
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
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
from mert_plugin.data.catalog import (
    ARCHIVE,
    CODEC_SUFFIXES,
    FORMER,
    IN_SOURCE,
    MISSING,
    PRESENT,
    SUITE,
    UNUSABLE,
    Catalog,
    Track,
    TrackTable,
    segment_name,
    segment_rows,
    slot_of,
    to_blob,
    to_text,
)
from mert_plugin.data.catalog_header import CORPUS_FORMAT, Cutting, Header
from mert_plugin.data.generations import PACKS, Pack
from mert_plugin.dsp.decoding import Damage, DecodeError, decode, quality_of, resampled, soundfile_blocks, windows
from mert_plugin.dsp.fingerprints import Fingerprinter
from mert_plugin.prepare.archives import ArchiveError
from mert_plugin.prepare.destination import CUTS_FOLDER, Destination
from mert_plugin.prepare.library import AUDIO_FOLDER
from mert_plugin.prepare.segments import FolderSegmentWriter, PackSegmentWriter, SegmentStore, SegmentWriter
from mert_plugin.prepare.sources import Item, Listing, Reader

# Cutting one audio file into segments, in a scratch folder.

SILENCE_RMS = 1e-4  # -80 dBFS, about three steps of 16-bit audio
_FULL_SCALE = 32767
_HOLE_MARGIN_SECONDS = 0.5


class Cut(NamedTuple):
    track: Track
    folder: Path | None = None  # holds new segments, which have no place in the corpus yet
    fingerprint: bytes = b""


class Cutter:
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
            if segment.std() < SILENCE_RMS:
                silent += 1
                continue
            pcm = np.rint(segment * 32768).astype(np.int16)
            content.update(pcm.data)
            encoded = io.BytesIO()  # written by Python, so that a full disk is not taken for a bad track
            soundfile.write(encoded, pcm, SAMPLE_RATE_HZ, "PCM_16", format=CODEC_SUFFIXES[self._codec][1:])
            (folder / (name := segment_name(".", number, self._codec))).write_bytes(encoded.getbuffer())
            segments[number] = [name, len(pcm)]
        return content.hexdigest()[:16], silent, total


# Recognising a source file by its bytes or its samples. Only new samples need to be stored.

OGG_SUFFIXES = (".ogg", ".oga", ".opus")


class TrackIdentifier:
    """Several threads may use it at once."""

    def __init__(
        self, record: Catalog, settings: Header, reader: Reader, is_whole: Callable[[Track], bool], scratch: Path
    ) -> None:
        self._record, self._settings, self._reader, self._is_whole = record, settings, reader, is_whole
        self._cutter = Cutter(settings.cutting, settings.codec, scratch)
        self._cutting = list(astuple(settings.cutting))
        self._older_oggs = set(settings.older_ogg_seconds)

    def examine(self, item: Item) -> Cut:
        bare = Track(item.source, item.unit.stamp, cutting=self._cutting, unit=item.unit.name)
        if item.problem or item.is_archive:
            state = ARCHIVE if item.is_archive else UNUSABLE
            problem = item.problem or None
            return Cut(replace(bare, state=state, left_out=problem, is_in_doubt=item.is_transient, others=item.others))
        try:
            with self._reader.opened(item) as path:
                cut = self._examine_file(path, bare)
                if self._settings.group_by == "artist" and cut.track.segments:
                    cut = cut._replace(track=replace(cut.track, artist=item.artist or artist_tag(path)))
                return cut
        except ArchiveError as error:
            return Cut(replace(bare, state=UNUSABLE, left_out=str(error), is_in_doubt=True))

    def _examine_file(self, path: Path, bare: Track) -> Cut:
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
        return (
            track.state not in (FORMER, SUITE) and track.codec in ("", self._settings.codec) and self._is_whole(track)
        )

    def _with_bytes_of(self, bare: Track) -> Track | None:
        unhashed = self._record.tracks.all("source = ? AND +file = ''", to_blob(bare.source))  # from format 1
        known = [track for track in unhashed if track.segments and track.stamp == bare.stamp[:2]]
        known += [track for track in self._record.having("file", bare.file) if not track.is_in_doubt]
        return next((track for track in known if track.cutting == self._cutting and self._is_usable(track)), None)

    def with_samples_of(self, track: Track, known: list[Track] | None = None) -> Track | None:
        """A track whose stored segments have the same samples, from `known` or from the record."""
        lengths = [samples for _, samples in track.segments]
        known = self._record.having("content", track.content) if known is None else known
        known = [other for other in known if [samples for _, samples in other.segments] == lengths]
        return next(filter(self._is_usable, known), None)

    def _cut_by_libsndfile(self, path: Path, track: Track) -> Track | None:
        seconds = track.samples // SAMPLE_RATE_HZ
        if not track.source.lower().endswith(OGG_SUFFIXES) or self._older_oggs.isdisjoint(
            range(seconds - 1, seconds + 2)
        ):
            return None
        other = self._cutter.as_libsndfile_cuts(path, track)
        return other and self.with_samples_of(other)


def artist_tag(path: Path) -> str:
    """Empty if the file has no such tag."""
    options = {"protocol_whitelist": "file"}
    with suppress(av.FFmpegError, OSError), av.open(f"file:{path}", metadata_errors="ignore", options=options) as file:
        places = (file.metadata, *(stream.metadata for stream in file.streams.audio))  # Ogg has its tags in the stream
        tags = {key.lower(): value for place in places for key, value in place.items()}
        return str(tags.get("artist") or tags.get("album_artist") or "")
    return ""


_SAME_UNIT = "tracks.slot = units.slot AND tracks.unit = units.unit"
_MINE = "position >= ? AND position < ?"
_MOST_NOTED = 50_000


class Scan:
    """Works on the files of one `share`. It puts their tracks into `found`, and changes nothing in the record."""

    def __init__(
        self,
        destination: Destination,
        record: Catalog,
        listing: Listing,
        storeroom: SegmentStore,
        settings: Header,
        share: RankInfo,
        rereads_archives: bool,
    ) -> None:
        """`rereads_archives` is for a corpus of an earlier release, which could overlook members."""
        self._destination, self._record, self._listing, self._storeroom = destination, record, listing, storeroom
        self._settings, self._share, self._database = settings, share, record.database
        self._positions = listing.share(share.rank, share.ranks)
        self._key = digest(CORPUS_FORMAT, settings.cutting, settings.codec, settings.group_by == "artist")
        self.found = TrackTable(record.database, "found")
        self.notes: list[str] = []  # those that are of no more use once the corpus is published
        self._database.run("CREATE TABLE prints (content PRIMARY KEY, stored)")
        self._database.run("CREATE TABLE pending (position INTEGER PRIMARY KEY)")
        self._find_pending(rereads_archives)
        self.has_work = bool(self._database.value("SELECT 1 FROM pending LIMIT 1"))
        self._read_notes()

    def _find_pending(self, rereads_archives: bool) -> None:
        """The files that the record does not have as they are now, or whose segments are gone."""
        database, settings, mine = self._database, self._settings, (self._positions.start, self._positions.stop)
        self._listing.add_stamps(self._positions, self._share.threads)
        database.run("CREATE TABLE packs (place PRIMARY KEY)")
        database.connection.executemany("INSERT INTO packs VALUES (?)", zip(self._storeroom.packs))
        is_stale = (
            "tracks.stamp != units.stamp OR cutting != ? OR is_in_doubt OR codec NOT IN ('', ?) "
            f"OR (? AND artist IS NULL AND samples) OR (place LIKE '{PACKS}/%' AND place NOT IN packs)"
        ) + f" OR state = '{ARCHIVE}'" * rereads_archives
        worst = f"SELECT max({is_stale}) FROM tracks WHERE {_SAME_UNIT} AND {IN_SOURCE}"
        wanted = to_text(list(astuple(settings.cutting))), settings.codec, settings.group_by == "artist"
        database.run(
            f"INSERT INTO pending SELECT position FROM units WHERE {_MINE} AND ({worst}) IS NOT 0", *mine, *wanted
        )

        def broken(rows: list[Any]) -> list[int]:
            tracks = ((position, segment_rows(*columns)) for position, *columns in rows)
            return [position for position, segments in tracks if self._storeroom.existing(segments) != segments]

        in_folders = database.run(
            f"SELECT position, place, codec, segments FROM units CROSS JOIN tracks ON {_SAME_UNIT} "
            f"WHERE {_MINE} AND {IN_SOURCE} AND samples AND place NOT LIKE '{PACKS}/%'",
            *mine,
        )
        for positions in in_threads(broken, batches(in_folders, 256), self._share.threads, ahead=2):
            database.connection.executemany("INSERT OR IGNORE INTO pending VALUES (?)", zip(positions))

    def _read_notes(self) -> None:
        store, share = self._destination.store, self._share
        for entry in store.list(f"{CUTS_FOLDER}/notes"):
            self.notes.append(entry.name)
            match = re.fullmatch(rf".*/{self._key}-(\d+)-of-(\d+)-\w+\.jsonl", entry.name)
            if not match or (int(match[2]) == share.ranks and int(match[1]) != share.rank):
                continue
            try:
                pack, *lines = map(json.loads, store.read(entry.name).splitlines())
            except (FileNotFoundError, ValueError):  # its tracks are cut again
                continue
            if pack is None or self._storeroom.adopt(Pack(*pack)):
                for fields, fingerprint in lines:
                    if self._is_wanted(track := Track(**fields)):
                        self._keep(track, base64.b64decode(fingerprint))

    def _is_wanted(self, track: Track) -> bool:
        sql = "SELECT stamp FROM units CROSS JOIN pending USING (position) WHERE slot = ? AND unit = ?"
        stamp = self._database.value(sql, slot_of(track.unit), to_blob(track.unit))
        return stamp == to_text(track.stamp) and not self._is_done(track.source) and self._storeroom.is_whole(track)

    def _is_done(self, source: str) -> bool:
        return self._database.value("SELECT 1 FROM found WHERE source = ?", to_blob(source)) is not None

    def _keep(self, track: Track, fingerprint: bytes) -> None:
        self.found.insert(track)
        if fingerprint:
            self._database.run("INSERT OR IGNORE INTO prints VALUES (?, ?)", track.content, fingerprint)

    def _items(self, reader: Reader) -> Iterator[Item]:
        for position in array("q", (position for (position,) in self._database.run("SELECT position FROM pending"))):
            unit = self._listing.unit(position)
            if not self._is_complete(unit.name):
                yield from reader.items(unit, self._is_done)

    def _is_complete(self, unit: str) -> bool:
        """An archive is complete only if no note on one of its members has been lost."""
        if (own := self.found.first("source = ?", to_blob(unit))) is None:
            return False
        if self.found.count("slot = ? AND unit = ?", slot_of(unit), to_blob(unit)) == own.members + 1:
            return True
        self.found.delete(own)
        return False

    def cut(self, is_packed: bool, work: Path) -> None:
        destination, lines = self._destination, list[bytes]()
        reader = Reader(self._listing.store, destination.new_scratch(), self._settings.group_by == "artist")
        examiner = TrackIdentifier(self._record, self._settings, reader, self._storeroom.is_whole, work)
        with ExitStack() as stack:
            shelf: SegmentWriter
            if is_packed or destination.folder is None:
                shelf = packs = PackSegmentWriter(destination.store, self._storeroom, work)
                stack.callback(packs.discard)
            else:
                shelf = FolderSegmentWriter(destination.folder / AUDIO_FOLDER, self._record, self._storeroom)
            total = self._database.value("SELECT count(*) FROM pending")
            bar = stack.enter_context(tqdm(desc="Cutting", total=total, unit="file", mininterval=1, delay=1))
            cuts = in_threads(examiner.examine, self._items(reader), self._share.threads, ahead=4)
            for cut in stack.enter_context(closing(cuts)):
                self._keep(track := self._placed(cut, examiner, shelf), cut.fingerprint)
                bar.update(track.source == track.unit)
                if not track.is_in_doubt:
                    lines.append(json.dumps([vars(track), base64.b64encode(cut.fingerprint).decode()]).encode())
                if shelf.is_full() or len(lines) >= _MOST_NOTED:
                    self._write_note(shelf, lines)
            self._write_note(shelf, lines)

    def _placed(self, cut: Cut, examiner: TrackIdentifier, shelf: SegmentWriter) -> Track:
        track = cut.track
        if track.state == ARCHIVE:
            members = "slot = ? AND unit = ?", slot_of(track.unit), to_blob(track.unit)
            return replace(track, members=self.found.count(*members))
        if cut.folder is None:
            return track
        if same := examiner.with_samples_of(track, self.found.all("content = ? AND samples LIMIT 1", track.content)):
            shutil.rmtree(cut.folder)
            return replace(track, segments=same.segments)
        return shelf.put(track, cut.folder)

    def _write_note(self, shelf: SegmentWriter, lines: list[bytes]) -> None:
        pack = shelf.finish()
        if lines:
            name = f"{self._key}-{self._share.rank}-of-{self._share.ranks}-{uuid.uuid4().hex}.jsonl"
            self.notes.append(f"{CUTS_FOLDER}/notes/{name}")
            self._destination.store.write(self.notes[-1], b"\n".join([json.dumps(pack).encode(), *lines]))
            lines.clear()

    def mark_unsettled(self) -> None:
        """Fills the table `unsettled` with the recorded tracks that were not seen again as they were."""
        is_settled = f"SELECT 1 FROM units WHERE {_SAME_UNIT} AND position NOT IN pending"
        self._database.run(
            f"INSERT INTO unsettled SELECT id FROM tracks WHERE state = '{MISSING}' "
            f"OR ({IN_SOURCE} AND NOT EXISTS ({is_settled}))"
        )

    def fingerprint(self, track: Track) -> bytes | None:
        stored: bytes | None = self._database.value("SELECT stored FROM prints WHERE content = ?", track.content)
        return stored

"""Finding which source files are new or changed, and cutting them.

Finished work is noted in `.cuts/`, so that a killed run continues, and so that one rank can collect the work of all.
"""

import base64
import json
import re
import shutil
import uuid
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mert_plugin.data.packs.generation import PACKS, Pack
from mert_plugin.data.record.header import CORPUS_FORMAT, Header
from mert_plugin.data.record.record import Record
from mert_plugin.data.record.tracks import (
    ARCHIVE,
    IN_SOURCE,
    MISSING,
    Track,
    TrackTable,
    segment_rows,
    slot_of,
    to_blob,
    to_text,
)
from mert_plugin.prepare.cutting.cutter import Cut
from mert_plugin.prepare.cutting.examiner import Examiner
from mert_plugin.prepare.cutting.shelves import FolderShelf, PackShelf, Shelf
from mert_plugin.prepare.cutting.storeroom import Storeroom
from mert_plugin.prepare.destination import CUTS_FOLDER, Destination
from mert_plugin.prepare.library import AUDIO_FOLDER
from mert_plugin.prepare.sources.items import Item, Reader
from mert_plugin.prepare.sources.listing import Listing
from mert_plugin.runtime.parallel import Share, batches, in_threads
from mert_plugin.storage.digests import digest

_SAME_UNIT = "tracks.slot = units.slot AND tracks.unit = units.unit"
_MINE = "position >= ? AND position < ?"
_MOST_NOTED = 50_000


class Scan:
    """Works on the files of one `share`. It puts their tracks into `found`, and changes nothing in the record."""

    def __init__(
        self,
        destination: Destination,
        record: Record,
        listing: Listing,
        storeroom: Storeroom,
        settings: Header,
        share: Share,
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
        examiner = Examiner(self._record, self._settings, reader, self._storeroom.is_whole, work)
        with ExitStack() as stack:
            shelf: Shelf
            if is_packed or destination.folder is None:
                shelf = packs = PackShelf(destination.store, self._storeroom, work)
                stack.callback(packs.discard)
            else:
                shelf = FolderShelf(destination.folder / AUDIO_FOLDER, self._record, self._storeroom)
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

    def _placed(self, cut: Cut, examiner: Examiner, shelf: Shelf) -> Track:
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

    def _write_note(self, shelf: Shelf, lines: list[bytes]) -> None:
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

"""Whether a source is the one that a corpus was made from. Names and sizes prove nothing: albums share them."""

import functools
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import file_digest
from mert_plugin.core.parallel import RankInfo, in_threads
from mert_plugin.core.stores import store_at
from mert_plugin.core.urls import location
from mert_plugin.data.catalog import (
    FORMER,
    IN_CORPUS,
    PRESENT,
    SUITE,
    Catalog,
    Track,
    from_blob,
    slot_of,
    to_blob,
    to_text,
)
from mert_plugin.prepare.archives import ArchiveError
from mert_plugin.prepare.destination import Destination
from mert_plugin.prepare.reconcile import Names
from mert_plugin.prepare.scan import TrackIdentifier
from mert_plugin.prepare.sources import Item, Listing, Reader, folder_of

_BOTH = "for one corpus of both, keep each album, or a link to it, in a subfolder of one folder, and prepare that"
_KNOWN = f"state NOT IN ('{FORMER}', '{SUITE}')"
# The table `here` has the name of each track in the source, with its digests if they were worth reading.
_IS_HERE = "(content IN (SELECT content FROM here) OR file IN (SELECT file FROM here WHERE file IS NOT NULL))"


def refuse_other_music(
    destination: Destination, record: Catalog, listing: Listing, prune: bool, share: RankInfo
) -> None:
    """Writes nothing to the corpus."""
    source, data, earlier = listing.source, destination.location, record.header.music
    if not earlier:
        return
    if location(earlier).resolve() != source.resolve():
        if (names := _Survey(destination, record, listing, share).lacking()).count:
            raise UserError(
                f"{data} was made from {earlier}, and {source} is other music: it lacks {names.count} of the tracks "
                f"({names}). Nothing was changed. Choose another DATA; or, {_BOTH}."
            )
    elif not prune and not _has_unchanged_file(record, listing, share):
        names = _Survey(destination, record, listing, share).replaced()
        if names.count > 1:
            raise UserError(
                f"{data} was made from other music in {source}: none of it is left, and {names} would be replaced. "
                f"Nothing was changed. Choose another DATA; give --prune to drop the earlier music; or, {_BOTH}."
            )


def _has_unchanged_file(record: Catalog, listing: Listing, share: RankInfo) -> bool:
    """The usual case, which the first file of a rank's own share settles."""
    own = listing.share(share.rank, share.ranks)
    for position in itertools.chain(own, range(own.stop, listing.count + 1), range(1, own.start)):
        unit = listing.unit(position)
        record.load_slots(slot := slot_of(unit.name), slot)
        same = f"slot = ? AND unit = ? AND stamp = ? AND {IN_CORPUS}"
        if record.tracks.first(same, slot, to_blob(unit.name), to_text(unit.stamp)):
            return True
    return False


class _Survey:
    """Identifies the tracks of the source by their digests."""

    def __init__(self, destination: Destination, record: Catalog, listing: Listing, share: RankInfo) -> None:
        record.load_all()
        self._record, self._tracks, self._database = record, record.tracks, record.database
        self._listing, self._threads = listing, share.threads
        self._reader = Reader(listing.store, scratch := destination.new_scratch())
        self._examiner = TrackIdentifier(record, record.header, self._reader, lambda track: True, scratch)
        self._database.run("CREATE TABLE here (source PRIMARY KEY, content, file)")
        self._database.run("CREATE TABLE clues (clue PRIMARY KEY)")  # sizes and stems that make a file worth reading
        rows = self._database.run(f"SELECT source, json_extract(stamp, '$[0]') FROM tracks WHERE {_KNOWN}")
        clues = (clue for source, size in rows for clue in (_stem(from_blob(source)), size))
        self._database.connection.executemany("INSERT OR IGNORE INTO clues VALUES (?)", zip(clues))

    def _identified(self) -> Iterator[Track | None]:
        units = map(self._listing.unit, range(1, self._listing.count + 1))
        items = (item for unit in units for item in self._reader.items(unit) if not item.is_archive)
        with closing(in_threads(lambda item: (item.source, self._identify(item)), items, self._threads, 4)) as results:
            for source, track in results:
                track = track if track and track.segments else None
                digests = (track.content, track.file or None) if track else (None, None)
                self._database.run("INSERT OR REPLACE INTO here VALUES (?, ?, ?)", to_blob(source), *digests)
                yield track

    def _identify(self, item: Item) -> Track | None:
        stamp = item.unit.stamp
        namesakes = self._tracks.all(f"source = ? AND {_KNOWN}", to_blob(item.source))
        known = next((track for track in namesakes if stamp and track.stamp in (stamp, stamp[:2])), None)
        has_clue = functools.partial(self._database.value, "SELECT 1 FROM clues WHERE clue = ?")
        if known is None and has_clue(_stem(item.source)):  # a retagged file is known by its samples
            track, folder, _ = self._examiner.examine(item)
            if folder:
                shutil.rmtree(folder)
            return track
        if item.copy or (known is None and stamp and has_clue(stamp[0])):
            with suppress(ArchiveError, OSError), self._reader.opened(item) as path:
                if known is None and path.is_file():
                    return self._tracks.first(f"file = ? AND {_KNOWN}", file_digest(path))
        return known

    def replaced(self) -> Names:
        """The names that other music has taken. None, and no more reading, once one track is found."""
        for track in filter(None, self._identified()):
            if self._tracks.first(f"(content = ? OR file = ?) AND {IN_CORPUS}", track.content, track.file or None):
                return Names()
        taken = f"state = '{PRESENT}' AND source IN (SELECT source FROM here WHERE content IS NOT NULL)"
        return Names.of(track.source for track in self._tracks.each(taken))

    def lacking(self) -> Names:
        """None for a folder that has moved, also if some of its tracks have changed since."""
        tracks, database = self._tracks, self._database
        for _ in self._identified():
            pass
        if not tracks.first(IN_CORPUS):  # format 1, with nothing but names left
            has_a_name = tracks.first("source IN (SELECT source FROM here)")
            return Names.of(() if has_a_name else (track.source for track in tracks.each("1")))
        is_known = f"EXISTS (SELECT 1 FROM tracks WHERE (content = here.content OR file = here.file) AND {_KNOWN})"
        database.run(f"CREATE TABLE new AS SELECT source FROM here WHERE NOT {is_known}")
        is_lost = f"state = '{PRESENT}' AND {_IS_HERE} IS NOT 1"
        kept, lost = tracks.count(f"{IN_CORPUS} AND {_IS_HERE}"), tracks.count(is_lost)
        # A track that is still in the first folder has not changed, whatever has its name here.
        first = store_at(folder_of(location(self._record.header.music)))
        displaces = any(first.stat(track.unit) for track in tracks.each(f"{is_lost} AND source IN new"))
        has_moved = kept and not displaces and (kept >= lost or not database.value("SELECT 1 FROM new LIMIT 1"))
        return Names.of(() if has_moved else (track.source for track in tracks.each(is_lost if lost else IN_CORPUS)))


def _stem(source: str) -> bytes:
    return to_blob(os.path.splitext(source.rpartition("/")[2])[0])

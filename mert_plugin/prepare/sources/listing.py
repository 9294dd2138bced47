"""The audio files and archives of a source, kept in a table so that a million of them cost no memory."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mert_plugin.data.corpus.versions import RECORD
from mert_plugin.data.packs.generation import PACKS
from mert_plugin.data.record.tracks import Database, from_blob, names_under, slot_of, to_blob, to_text
from mert_plugin.prepare.library import AUDIO_FOLDER, SEGMENTS_OF_A_CORPUS, walk
from mert_plugin.prepare.sources.names import folder_to_skip, is_archive, is_audio, is_hidden, kind_of
from mert_plugin.runtime.parallel import batches, in_threads
from mert_plugin.storage.stores import store_at
from mert_plugin.storage.urls import Location

_BATCH = 512


class Unit(NamedTuple):
    """One source file: a track, or an archive of tracks."""

    name: str
    stamp: list[Any]  # its size first; empty if it cannot be reached


def folder_of(source: Location) -> Location:
    """A source is a folder, or one archive."""
    return source.parent if is_archive(source.name) and store_at(source.parent).stat(source.name) else source


class Listing:
    """Fills the table `units`. Its positions count from 1, in the order of the slots of the record."""

    def __init__(self, source: Location, database: Database) -> None:
        self.source, self.store, self._database = source, store_at(folder_of(source)), database
        self.others: Counter[str] = Counter()  # files that are not music, by suffix
        database.run("CREATE TABLE skipped (name PRIMARY KEY, reason)")
        database.run("CREATE TABLE files (unit, slot, stamp, real, is_link)")
        self._corpora: list[str] = []
        is_local_folder = isinstance(source, Path) and self.store.location == source
        rows = self._local_files(Path(str(source))) if is_local_folder else self._listed_files()
        database.connection.executemany("INSERT INTO files VALUES (?, ?, ?, ?, ?)", rows)
        self._drop_links() if is_local_folder else self._drop_corpora()
        database.run("CREATE TABLE units (position INTEGER PRIMARY KEY, unit, slot, stamp)")
        database.run("INSERT INTO units (unit, slot, stamp) SELECT unit, slot, stamp FROM files ORDER BY slot, unit")
        database.run("CREATE INDEX units_by_name ON units (slot, unit)")
        database.run("DROP TABLE files")
        self.count: int = database.value("SELECT count(*) FROM units")
        self.has_corpus = bool(database.value("SELECT 1 FROM skipped WHERE reason = ?", SEGMENTS_OF_A_CORPUS))

    def _skip(self, name: str, reason: str) -> None:
        self._database.run("INSERT OR IGNORE INTO skipped VALUES (?, ?)", to_blob(name), reason)

    def _is_music(self, name: str) -> bool:
        base = name.rpartition("/")[2]
        if is_music := not is_hidden(base) and (is_audio(base) or is_archive(base)):
            return is_music
        self.others[kind_of(base)] += 1
        return False

    def _local_files(self, folder: Path) -> Iterator[tuple[Any, ...]]:
        for name, real, is_link in walk(folder, self._skip, skips_corpora=True):
            if is_link and not (is_audio(name) or is_archive(name) or os.path.exists(real)):
                self._skip(name, "unreadable: a link that leads nowhere")
            elif self._is_music(name):
                yield to_blob(name), slot_of(name), None, to_blob(real), is_link

    def _listed_files(self) -> Iterator[tuple[Any, ...]]:
        is_folder = self.store.location == self.source
        for name, size, version in (
            self.store.list() if is_folder else filter(None, [self.store.stat(self.source.name)])
        ):
            *folders, base = name.split("/")
            if skipped := next(((n, why) for n, each in enumerate(folders) if (why := folder_to_skip(each))), None):
                self._skip("/".join(folders[: skipped[0] + 1]), skipped[1])
            elif self._is_music(name):
                stamp = None if isinstance(self.source, Path) else to_text([size, version])
                yield to_blob(name), slot_of(name), stamp, None, False
            elif base == RECORD:
                self._corpora.append(name.removesuffix(RECORD))

    def _drop_links(self) -> None:
        """A file that has several names is read under the first that is not a link."""
        database = self._database
        if not database.value("SELECT 1 FROM files WHERE is_link LIMIT 1"):
            return
        database.run("CREATE INDEX files_by_path ON files (real, is_link, unit)")
        first = "SELECT unit FROM files WHERE real = link.real ORDER BY is_link, unit LIMIT 1"
        database.run(f"CREATE TABLE links AS SELECT unit, ({first}) AS first FROM files AS link WHERE is_link")
        database.run("INSERT OR IGNORE INTO skipped SELECT unit, first FROM links WHERE unit != first")
        database.run("DELETE FROM files WHERE unit IN (SELECT unit FROM links WHERE unit != first)")

    def _drop_corpora(self) -> None:
        for folder in (corpus + name for corpus in self._corpora for name in (AUDIO_FOLDER, PACKS)):
            inside = names_under(folder)
            if self._database.run("DELETE FROM files WHERE unit > ? AND unit < ?", *inside).rowcount:
                self._skip(folder, SEGMENTS_OF_A_CORPUS)

    def skipped(self) -> Iterator[tuple[str, str]]:
        """The files and folders that may have held music, each with the reason for leaving it out."""
        for name, reason in self._database.run("SELECT name, reason FROM skipped ORDER BY name"):
            yield from_blob(name), f"a link to {from_blob(reason)}" if isinstance(reason, bytes) else reason

    def share(self, rank: int, ranks: int) -> range:
        """The positions of a rank's files."""
        return range(1 + self.count * rank // ranks, 1 + self.count * (rank + 1) // ranks)

    def add_stamps(self, positions: range, threads: int) -> None:
        """A remote listing has them already. On a disk each costs a request, so a rank asks only for its own."""
        if not isinstance(self.source, Path):
            return

        def stamps(batch: list[tuple[int, bytes]]) -> list[tuple[str, int]]:
            return [(to_text(self.stamp_now(from_blob(unit))), position) for position, unit in batch]

        sql = "SELECT position, unit FROM units WHERE position >= ? AND position < ?"
        rows = (
            row
            for first in positions[::_BATCH]
            for row in self._database.run(sql, first, min(first + _BATCH, positions.stop)).fetchall()
        )
        for stamped in in_threads(stamps, batches(rows, _BATCH), threads, ahead=2):
            self._database.connection.executemany("UPDATE units SET stamp = ? WHERE position = ?", stamped)

    def stamp_now(self, name: str) -> list[Any]:
        try:
            stat = os.stat(f"{self.store.location}/{name}")
        except OSError:
            return []
        return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]

    def unit(self, position: int) -> Unit:
        with self._database.lock:
            name, stamp = self._database.run("SELECT unit, stamp FROM units WHERE position = ?", position).fetchone()
        return Unit(from_blob(name), self.stamp_now(from_blob(name)) if stamp is None else json.loads(stamp))

"""The tracks of a source: its audio files and archives, and the members of those."""

import io
import itertools
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from mert_plugin.core.files import writing_to
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.stores import Store, store_at
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog import SourceFiles
from mert_plugin.data.generations import PACKS, RECORD
from mert_plugin.prepare.archives import (
    MOST_MEMBER_BYTES,
    TOO_LARGE,
    ArchiveError,
    Member,
    parquet_members,
    starts_as_audio,
    tar_members,
    zip_members,
)
from mert_plugin.prepare.library import (
    ARTIST_KEYS,
    AUDIO_FOLDER,
    SEGMENTS_OF_A_CORPUS,
    folder_to_skip,
    is_archive,
    is_audio,
    is_hidden,
    kind_of,
    walk,
)

_BATCH = 512
_MOST_SIDECAR_BYTES = 1 << 20
_REMOTE_READ_BYTES = 1 << 23  # files are read in order, and each request has its latency


class SourceFile(NamedTuple):
    """One source file: a track, or an archive of tracks."""

    name: str
    stamp: list[Any]  # its size first; empty if it cannot be reached


def folder_of(source: Location) -> Location:
    """A source is a folder, or one archive."""
    return source.parent if is_archive(source.name) and store_at(source.parent).stat(source.name) else source


class Listing:
    """Finds the audio files and archives of a source, and keeps them in `files`."""

    def __init__(self, source: Location, files: SourceFiles) -> None:
        self.source, self.store, self.files = source, store_at(folder_of(source)), files
        self.others: Counter[str] = Counter()  # files that are not music, by suffix
        if isinstance(source, Path) and self.store.location == source:
            files.add(self._local_files(source))
            files.drop_links()
        else:
            corpora: list[str] = []
            files.add(self._listed_files(corpora))
            for folder in (corpus + name for corpus in corpora for name in (AUDIO_FOLDER, PACKS)):
                files.drop_folder(folder, SEGMENTS_OF_A_CORPUS)
        files.number()

    def _is_music(self, name: str) -> bool:
        base = name.rpartition("/")[2]
        if is_music := not is_hidden(base) and (is_audio(base) or is_archive(base)):
            return is_music
        self.others[kind_of(base)] += 1
        return False

    def _local_files(self, folder: Path) -> Iterator[tuple[str, None, str, bool]]:
        for name, real, is_link in walk(folder, self.files.skip, skips_corpora=True):
            if is_link and not (is_audio(name) or is_archive(name) or os.path.exists(real)):
                self.files.skip(name, "unreadable: a link that leads nowhere")
            elif self._is_music(name):
                yield name, None, real, is_link

    def _listed_files(self, corpora: list[str]) -> Iterator[tuple[str, list[Any] | None, str, bool]]:
        """Adds the folder of each corpus that it comes across to `corpora`."""
        is_folder = self.store.location == self.source
        entries = self.store.list() if is_folder else filter(None, [self.store.stat(self.source.name)])
        for name, size, version in entries:
            *folders, base = name.split("/")
            if skipped := next(((n, why) for n, each in enumerate(folders) if (why := folder_to_skip(each))), None):
                self.files.skip("/".join(folders[: skipped[0] + 1]), skipped[1])
            elif self._is_music(name):
                yield name, None if isinstance(self.source, Path) else [size, version], "", False
            elif base == RECORD:
                corpora.append(name.removesuffix(RECORD))

    def __getitem__(self, position: int) -> SourceFile:
        ((name, stamp),) = self.files.at(range(position, position + 1))
        return SourceFile(name, self._stamp_now(name) if stamp is None else stamp)

    def share(self, rank: int = 0, ranks: int = 1) -> range:
        """The positions of a rank's files."""
        return range(1 + self.files.count * rank // ranks, 1 + self.files.count * (rank + 1) // ranks)

    def add_stamps(self, positions: range, threads: int) -> None:
        """A remote listing has them already. On a disk each costs a request, so a rank asks only for its own."""
        if not isinstance(self.source, Path):
            return

        def stamps(batch: list[tuple[str, Any]]) -> list[list[Any]]:
            return [self._stamp_now(name) for name, _ in batch]

        ranges = [positions[first : first + _BATCH] for first in range(0, len(positions), _BATCH)]
        for batch, own in zip(ranges, in_threads(stamps, map(self.files.at, ranges), threads, ahead=2)):
            self.files.set_stamps(batch, own)

    def _stamp_now(self, name: str) -> list[Any]:
        try:
            stat = os.stat(f"{self.store.location}/{name}")
        except OSError:
            return []
        return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


@dataclass(frozen=True)
class Item:
    """One track to cut; or, with `is_archive`, the end of an archive."""

    source: str
    file: SourceFile
    copy: Path | None = None  # of a member
    problem: str = ""
    is_transient: bool = False  # the problem may be the disk's
    artist: str = ""
    is_archive: bool = False
    others: dict[str, int] = field(default_factory=dict)  # the archive's members that are not audio, by suffix


class SourceReader:
    """From source files to single tracks. An archive is read in order, and is never unpacked.

    Each member waits in a scratch file of its own while it is decoded, under a name that owes nothing to the archive.
    """

    def __init__(self, store: Store, scratch: Path, wants_artists: bool = False) -> None:
        self._store, self._scratch, self._wants_artists = store, scratch, wants_artists

    def items(self, file: SourceFile, is_done: Callable[[str], bool] = lambda source: False) -> Iterator[Item]:
        """The members for which `is_done` holds are not read."""
        if not is_archive(file.name):
            yield Item(file.name, file)
            return
        end = Item(file.name, file, is_archive=True, others=(others := Counter[str]()))
        try:
            with self._open(file.name) as opened:
                artists = _artists(file.name, opened) if self._wants_artists else {}
                for source, member, problem in _tracks(file.name, _members(file.name, opened), others):
                    if not is_done(source):
                        artist = member.artist or next(filter(None, map(artists.get, _keys(member.name))), "")
                        yield self._item(Item(source, file, problem=problem, artist=artist), member)
        except ArchiveError as error:
            end = replace(end, problem=str(error), is_transient=_is_the_disks(error))
        yield end

    def _open(self, name: str) -> IO[bytes]:
        try:
            if isinstance(folder := self._store.location, Path) and (folder / name).is_fifo():
                raise ArchiveError("unreadable: not a file")
            file = self._store.open(name)
            if isinstance(file, io.BufferedReader) and not isinstance(folder, Path):
                return io.BufferedReader(file.detach(), _REMOTE_READ_BYTES)
            return file
        except OSError as error:
            raise ArchiveError(f"unreadable: {error.strerror or 'it is gone'}") from error

    def _item(self, item: Item, member: Member) -> Item:
        try:
            return item if item.problem else replace(item, copy=self._copy(item.source, member.blocks()))
        except ArchiveError as error:
            return replace(item, problem=str(error), is_transient=_is_the_disks(error))

    def _copy(self, source: str, blocks: Iterable[bytes]) -> Path:
        suffix = os.path.splitext(source)[1].lower() if is_audio(source) else ""  # one of a fixed list
        path = Path(tempfile.mkdtemp(dir=self._scratch), f"track{suffix}")
        try:
            with writing_to(self._scratch), open(path, "wb") as file:
                file.writelines(blocks)
        except BaseException:
            shutil.rmtree(path.parent)
            raise
        return path

    @contextmanager
    def opened(self, item: Item) -> Iterator[Path]:
        """The track as a local file. Threads may call this at the same time. Raises ArchiveError."""
        if item.problem:
            raise ArchiveError(item.problem)
        if (path := item.copy) is None:
            if isinstance(folder := self._store.location, Path):
                yield folder / item.source
                return
            with self._open(item.source) as file:
                path = self._copy(item.source, iter(lambda: file.read(1 << 24), b""))
        try:
            yield path
        finally:
            shutil.rmtree(path.parent)


def _is_the_disks(error: ArchiveError) -> bool:
    return getattr(error.__cause__, "errno", None) is not None


def _members(name: str, file: IO[bytes], verifies: bool = True) -> Iterator[Member]:
    file.seek(0)
    if name.lower().endswith(".parquet"):
        return parquet_members(file)
    return zip_members(file) if name.lower().endswith(".zip") else tar_members(file, verifies)


def _parts(name: str) -> list[str]:
    """A backslash separates folders only in a name without a slash: in Shift JIS it is half of many characters."""
    return [part for part in name.split("/" if "/" in name else "\\") if part.strip(".")] or ["_"]


def _tracks(archive: str, members: Iterator[Member], others: Counter[str]) -> Iterator[tuple[str, Member, str]]:
    """Each member that may be music, with a name of its own and any reason not to read it. `others` counts the rest."""
    copies: dict[str, int] = {}  # each name given, with the last number that a namesake got
    for member in members:
        *folders, base = _parts(member.name)
        is_named = member.is_audio or is_audio(base) or is_archive(base)
        if base.startswith("._") and not member.is_audio:  # macOS keeps a file's attributes under such a name
            others["hidden"] += 1
        elif (track := member if is_named else _if_audio(member)) is None:
            others[kind_of(base)] += 1
        else:
            source = wanted = "/".join([archive, *folders, base])
            while source in copies:
                copies[wanted] += 1
                source = f" ({copies[wanted]})".join(os.path.splitext(wanted))
            copies[source] = 1
            yield source, track, _problem(track, folders, base)


def _if_audio(member: Member) -> Member | None:
    """For a member whose name says nothing, such as `song.flac.data`."""
    with suppress(ArchiveError):
        if starts_as_audio(first := next(blocks := iter(member.blocks()), b"")):
            return replace(member, blocks=lambda: itertools.chain([first], blocks))
    return None


def _problem(member: Member, folders: list[str], base: str) -> str:
    if member.size > MOST_MEMBER_BYTES:
        return TOO_LARGE
    if member.is_audio:  # its name is a label in a table
        return ""
    if skipped := next(filter(None, map(folder_to_skip, folders)), None):
        return f"in {skipped}"
    return "a hidden file" if is_hidden(base) else "an archive inside an archive; extract it" * is_archive(base)


def _keys(name: str) -> list[str]:
    """What a file may share with its JSON, the closest first. The last is WebDataset's key: all before a dot."""
    *folders, base = _parts(name)
    return ["/".join([*folders, key]) for key in (base, os.path.splitext(base)[0], base.partition(".")[0])]


def _artists(archive: str, file: IO[bytes]) -> dict[str, str]:
    """By key, from the JSON files anywhere in an archive."""
    by_stem: dict[str, str] = {}
    by_key: dict[str, str] = {}
    with suppress(ArchiveError):  # which comes again, and is reported, when the audio is read
        for member in () if archive.lower().endswith(".parquet") else _members(archive, file, verifies=False):
            if member.name.lower().endswith(".json") and member.size <= _MOST_SIDECAR_BYTES:
                _, stem, key = _keys(member.name)
                by_stem[stem] = artist = _artist_in(member)
                by_key[key] = by_key.get(key) or artist
    return by_key | {stem: artist for stem, artist in by_stem.items() if artist}


def _artist_in(member: Member) -> str:
    with suppress(ArchiveError, ValueError, AttributeError, RecursionError):
        values = {key.lower(): value for key, value in json.loads(b"".join(member.blocks())).items()}
        return next((str(values[key]) for key in ARTIST_KEYS if values.get(key)), "")
    return ""

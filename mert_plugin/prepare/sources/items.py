"""From source files to single tracks. An archive is read in order, and is never unpacked.

Each member waits in a scratch file of its own while it is decoded, under a name that owes nothing to the archive.
"""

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
from typing import IO

from mert_plugin.prepare.sources.archives import tar_members, zip_members
from mert_plugin.prepare.sources.listing import Unit
from mert_plugin.prepare.sources.members import MOST_MEMBER_BYTES, TOO_LARGE, ArchiveError, Member, starts_as_audio
from mert_plugin.prepare.sources.names import ARTIST_KEYS, folder_to_skip, is_archive, is_audio, is_hidden, kind_of
from mert_plugin.prepare.sources.parquet import parquet_members
from mert_plugin.storage.stores import Store
from mert_plugin.storage.writes import writing_to

_MOST_SIDECAR_BYTES = 1 << 20
_REMOTE_READ_BYTES = 1 << 23  # files are read in order, and each request has its latency


@dataclass(frozen=True)
class Item:
    """One track to cut; or, with `is_archive`, the end of an archive."""

    source: str
    unit: Unit
    copy: Path | None = None  # of a member
    problem: str = ""
    is_transient: bool = False  # the problem may be the disk's
    artist: str = ""
    is_archive: bool = False
    others: dict[str, int] = field(default_factory=dict)  # the archive's members that are not audio, by suffix


class Reader:
    def __init__(self, store: Store, scratch: Path, wants_artists: bool = False) -> None:
        self._store, self._scratch, self._wants_artists = store, scratch, wants_artists

    def items(self, unit: Unit, is_done: Callable[[str], bool] = lambda source: False) -> Iterator[Item]:
        """The members for which `is_done` holds are not read."""
        if not is_archive(unit.name):
            yield Item(unit.name, unit)
            return
        end = Item(unit.name, unit, is_archive=True, others=(others := Counter[str]()))
        try:
            with self._open(unit.name) as file:
                artists = _artists(unit.name, file) if self._wants_artists else {}
                for source, member, problem in _tracks(unit.name, _members(unit.name, file), others):
                    if not is_done(source):
                        artist = member.artist or next(filter(None, map(artists.get, _keys(member.name))), "")
                        yield self._item(Item(source, unit, problem=problem, artist=artist), member)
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

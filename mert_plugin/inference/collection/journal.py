"""The journal that says which audio each embedding came from.

Each rank appends lines of JSON to a file of its own, so no file has two writers. A line describes one .npy file, and
is written just before that file appears. Of several lines for one name, the newest counts.
"""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mert_plugin.inference.embedding_folder import audio_digest
from mert_plugin.storage.writes import append, whole_file

SOURCES = ".sources.jsonl"
HIDDEN_FOLDER = ".collection"  # for the fingerprints, the search index and the files of other ranks
_FINGERPRINT_FILE_BYTES = 1 << 25  # a mounted bucket uploads a whole file after each append


class Entry(NamedTuple):
    """One line of the journal. The second release wrote only the first three fields."""

    name: str  # of the .npy file, relative to the folder
    audio: str
    audio_digest: str
    result_digest: str = ""
    audio_stamp: str = ""
    result_stamp: str = ""
    fingerprint: str = ""  # FILE:OFFSET:SIZE
    generation: int = 0  # higher for a later command
    twins: dict[str, str] | None = None  # the stamps of other audio files that have the same bytes and the same name

    @property
    def sources(self) -> dict[str, str]:
        """The stamp of each audio file that this is the embedding of."""
        return {self.audio: self.audio_stamp, **(self.twins or {})}


def audio_stamp(path: str | Path) -> str:
    """Return a text that changes with a file's content, or "" if there is no such file.

    It includes the ctime, because tag editors and `cp -p` can keep both the size and the mtime.
    """
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def result_stamp(path: str | Path) -> str:
    """Return the same without the ctime, which a rename changes."""
    return audio_stamp(path).rpartition(":")[0]


def has_content(path: str | Path, digest: str) -> bool:
    return bool(digest) and audio_digest(Path(path)) == digest


def is_intact(entry: Entry, result: str | Path) -> bool:
    """Tell whether the .npy file is as `mert embed` wrote it. It is read only if its stamp has changed."""
    stamp = result_stamp(result)
    return bool(stamp) and (stamp == entry.result_stamp or has_content(result, entry.result_digest))


def parse_entry(line: bytes) -> Entry | None:
    """Return None for a line that a kill has cut short, or that is damaged in another way."""
    try:
        fields = json.loads(line)
        entry = Entry(*fields)
    except (ValueError, TypeError):
        return None
    if not isinstance(fields, list) or {*map(type, entry[:7])} != {str} or not isinstance(entry.generation, int):
        return None
    # A journal that came with a download could name any file.
    is_outside = entry.name.startswith("/") or "/../" in f"/{entry.name}/"
    return None if is_outside or "\0" in entry.name + entry.audio or not isinstance(entry.twins or {}, dict) else entry


def entry_line(entry: Entry) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def read_fingerprint(folder: Path, entry: Entry) -> bytes:
    """Return the stored fingerprint of the entry's audio, or nothing if it is missing."""
    with suppress(OSError, ValueError):
        name, offset, size = entry.fingerprint.split(":")
        with open(folder / HIDDEN_FOLDER / os.path.basename(name), "rb") as file:
            file.seek(int(offset))
            if len(stored := file.read(int(size))) == int(size):
                return stored
    return b""


class Journal:
    def __init__(self, folder: Path, rank: int = 0) -> None:
        self._folder, self._hidden = folder, folder / HIDDEN_FOLDER
        self._own = self._hidden / f"sources.{rank}.jsonl" if rank else folder / SOURCES
        self._lines, self._generation, self.has_changed = 0, 1, False
        self._fingerprint_file, self._fingerprint_bytes = "", _FINGERPRINT_FILE_BYTES

    def files(self) -> list[Path]:
        return [file for file in (self._folder / SOURCES, *sorted(self._hidden.glob("sources.*"))) if file.is_file()]

    def _read(self) -> Iterator[Entry]:
        for path in self.files():
            with open(path, "rb") as file:
                yield from filter(None, map(parse_entry, file))

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The newest entry for each name. Its .npy file may have been deleted since."""
        entries: dict[str, Entry] = {}
        for entry in self._read():
            self._lines, self._generation = self._lines + 1, max(self._generation, entry.generation + 1)
            if entry.generation >= entries.get(entry.name, entry).generation:
                entries[entry.name] = entry
        return entries

    def living(self) -> Iterator[Entry]:
        """Yield the entries whose .npy files exist."""
        return (entry for entry in self.entries.values() if os.path.exists(f"{self._folder}/{entry.name}"))

    def add(self, entry: Entry) -> Entry:
        entries = self.entries
        entries[entry.name] = entry = entry._replace(generation=self._generation)
        start = b""
        if not self.has_changed:
            self._hidden.mkdir(exist_ok=True)
            start = b"\n" * self._own.exists()  # in case a kill has cut the last line short
        append(self._own, start + entry_line(entry))
        self._lines, self.has_changed = self._lines + 1, True
        return entry

    def add_fingerprint(self, fingerprint: bytes) -> str:
        """Store a fingerprint, and return the value for `Entry.fingerprint`."""
        if self._fingerprint_bytes >= _FINGERPRINT_FILE_BYTES:
            self._hidden.mkdir(exist_ok=True)
            self._fingerprint_file, self._fingerprint_bytes = f"fingerprints.{uuid.uuid4().hex[:12]}", 0
        append(self._hidden / self._fingerprint_file, fingerprint)
        offset, self._fingerprint_bytes = self._fingerprint_bytes, self._fingerprint_bytes + len(fingerprint)
        return f"{self._fingerprint_file}:{offset}:{len(fingerprint)}"

    def compact(self) -> None:
        """Rewrite the journal if most of its lines are outdated. No other process may be writing to the folder."""
        if self._lines > 2 * len(self.entries):
            with whole_file(self._folder / SOURCES) as file:
                file.writelines(map(entry_line, self.living()))
            for other in self.files()[1:]:
                other.unlink()

    def clear(self) -> None:
        """Forget everything. No other process may be writing to the folder."""
        for file in (*self.files(), *self._hidden.glob("fingerprints.*")):
            file.unlink()
        self.entries, self._lines = {}, 0

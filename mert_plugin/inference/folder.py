"""A folder with a .npy file for each audio file, and the journal that says which audio each came from.

Each rank appends lines of JSON to a journal file of its own, so no file has two writers. A line describes one .npy
file, and is written just before that file appears. Of several lines for one name, the newest counts.
"""

import itertools
import json
import logging
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mert_plugin.core.files import append, file_digest, whole_file
from mert_plugin.core.outputs import Output
from mert_plugin.inference.results import AudioFile, audio_stamp, has_content

if TYPE_CHECKING:
    import numpy as np

    from mert_plugin.inference.tracks import NewResult

logger = logging.getLogger(__name__)

MODEL, LAYERS, POOL = "model or checkpoint", "choice of --layers", "choice of --pool"  # keys of the folder's settings
PRECISION, DTYPE, POOL_SECONDS = "--precision", "--dtype", "--pool-seconds"

SOURCES = ".sources.jsonl"
HIDDEN_FOLDER = ".collection"  # for the fingerprints, the search index and the files of other ranks
_FINGERPRINT_FILE_BYTES = 1 << 25  # a mounted bucket uploads a whole file after each append


class JournalEntry(NamedTuple):
    """One line of the journal. Without a `result_digest`, the file's model is not certain, so it is never reused."""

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


def result_stamp(path: str | Path) -> str:
    """Return `audio_stamp` without the ctime, which a rename changes."""
    return audio_stamp(path).rpartition(":")[0]


def is_intact(entry: JournalEntry, result: str | Path) -> bool:
    """Tell whether the .npy file is there, and is not known to have changed. It is read only if its stamp has."""
    if not (stamp := result_stamp(result)):
        return False
    return stamp == entry.result_stamp or not entry.result_digest or has_content(result, entry.result_digest)


def open_array(path: str | Path) -> "np.ndarray | None":
    """Map a .npy file into memory. Return None if it is missing, or was cut short by a power cut."""
    import numpy as np

    try:
        values: np.ndarray = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return None
    return values


def open_embedding(path: str | Path) -> "np.ndarray | None":
    """The same, but also return None if the file is not shaped like an embedding."""
    import numpy as np

    if not isinstance(values := open_array(path), np.ndarray):
        return None
    return values if values.ndim in (2, 3) and values.size and values.dtype in ("<f4", "<f2") else None


def parse_entry(line: bytes) -> JournalEntry | None:
    """Return None for a line that a kill has cut short, or that is damaged in another way."""
    try:
        fields = json.loads(line)
        entry = JournalEntry(*fields)
    except (ValueError, TypeError):
        return None
    if not isinstance(fields, list) or {*map(type, entry[:7])} != {str} or not isinstance(entry.generation, int):
        return None
    # A journal that came with a download could name any file.
    is_outside = entry.name.startswith("/") or "/../" in f"/{entry.name}/"
    return None if is_outside or "\0" in entry.name + entry.audio or not isinstance(entry.twins or {}, dict) else entry


def entry_line(entry: JournalEntry) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def read_fingerprint(folder: Path, entry: JournalEntry) -> bytes:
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

    def _read(self) -> Iterator[JournalEntry]:
        for path in self.files():
            with open(path, "rb") as file:
                yield from filter(None, map(parse_entry, file))

    @cached_property
    def entries(self) -> dict[str, JournalEntry]:
        """The newest entry for each name. Its .npy file may have been deleted since."""
        entries: dict[str, JournalEntry] = {}
        for entry in self._read():
            self._lines, self._generation = self._lines + 1, max(self._generation, entry.generation + 1)
            if entry.generation >= entries.get(entry.name, entry).generation:
                entries[entry.name] = entry
        return entries

    def living(self) -> Iterator[JournalEntry]:
        """Yield the entries whose .npy files exist."""
        return (entry for entry in self.entries.values() if os.path.exists(f"{self._folder}/{entry.name}"))

    def add(self, entry: JournalEntry) -> JournalEntry:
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
        """Store a fingerprint, and return the value for `JournalEntry.fingerprint`."""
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


class EmbeddingFolder:
    """The `ResultStore` of embeddings and tokens. It replaces nothing that is not this command's."""

    keeps_order = False

    def __init__(
        self,
        output: Output,
        journal: Journal,
        names: Mapping[Path, Path],
        staged: Path,
        is_same: Callable[[Path, Path], bool],
    ) -> None:
        """`names` has the audio of all ranks. `staged` is this process's folder for unfinished files.

        A file that the journal does not list is replaced only if it `is_same` as the new result.
        """
        self._output, self._journal, self._names, self._staged, self._is_same = output, journal, names, staged, is_same
        self._wanted = {str(name) for name in names.values()}
        self._by_content = defaultdict[str, list[tuple[JournalEntry, str]]](list)  # entries, and their files' paths

    def _file(self, name: str) -> str:
        return f"{self._output.folder}/{name}"

    def _choices(self, audio: Path) -> Iterator[str]:
        """Yield the audio's own name, and then the same name in subfolders that are named after the album."""
        yield str(name := self._names[audio])
        album = audio.parents[len(name.parts) - 1].name or "audio"
        others = (f"{album}/{name}" if number == 1 else f"{album} {number}/{name}" for number in itertools.count(1))
        yield from (other for other in others if other not in self._wanted)

    def _earlier(self, audio: Path) -> JournalEntry | None:
        """Return the entry of an existing embedding that was made from this path."""
        for choice in self._choices(audio):
            if not os.path.lexists(self._file(choice)):
                break
            if (entry := self._journal.entries.get(choice)) and str(audio) in entry.sources:
                return entry
        return None

    def _is_edited(self, entry: JournalEntry) -> bool:
        """Tell whether someone else has written the file. One that a power cut has truncated is still ours."""
        file = self._file(entry.name)
        return not is_intact(entry, file) and open_array(file) is not None

    def outdated(self, files: Iterable[Path]) -> list[Path]:
        """Return the files that are new or may have changed, by their stamps. Refuse to replace an edited result."""
        outdated, edited = [], []
        for audio in files:
            entry = self._earlier(audio)
            stamps = audio_stamp(audio), entry and result_stamp(self._file(entry.name))
            if entry and stamps == (entry.sources[str(audio)], entry.result_stamp):
                continue
            outdated.append(audio)
            if entry and self._is_edited(entry):
                edited.append(entry.name)
        if edited:
            raise self._output.foreign(edited)
        self._by_content.clear()
        for entry in self._journal.entries.values() if outdated else ():
            if entry.result_digest:
                self._by_content[entry.audio_digest].append((entry, self._file(entry.name)))
        return outdated

    def is_unlisted(self, name: str) -> bool:
        """Tell whether the name is taken by a file that the journal does not list."""
        return name not in self._journal.entries and os.path.lexists(self._file(name))

    def has(self, audio: AudioFile) -> bool:
        return audio.digest in self._by_content

    def reuse(self, audio: AudioFile) -> bool:
        name = self._place(audio)
        stored = self._by_content[audio.digest]
        for entry, file in sorted(stored, key=lambda pair: pair[1] != self._file(name)):
            if not is_intact(entry, file):
                continue
            is_orphan = entry.name not in self._wanted and not any(map(os.path.exists, entry.sources))
            is_moved = file == self._file(name) or file.startswith(f"{self._staged}/") or is_orphan
            with suppress(FileNotFoundError):  # another rank has just moved it
                if not is_moved:
                    file = shutil.copyfile(file, f"{self._staged}/copy.npy")
                    if file_digest(Path(file)) != entry.result_digest:
                        continue
                stored.append((self._put(audio, name, file, entry.result_digest, entry.fingerprint), self._file(name)))
                self._remove_empty_folders(entry.name)
                return True
        return False

    def add(self, audio: AudioFile, result: "NewResult") -> None:
        file = Path(self._file(name := self._place(audio)))
        if name not in self._journal.entries and file.exists() and not self._is_same(file, result.file):
            audio.is_computed, audio.error = False, f"not the audio that {file} was made from; move that away"
            return
        fingerprint = self._journal.add_fingerprint(result.fingerprint)
        self._put(audio, name, str(result.file), file_digest(result.file), fingerprint)

    def discard(self, audio: AudioFile) -> None:
        """The file stays, and its entry shows a search that it is outdated."""

    def _other_sources(self, entry: JournalEntry, audio: Path) -> dict[str, str]:
        """Return the entry's audio files that still exist, other than `audio` under any path."""
        others = {path: stamp for path, stamp in entry.sources.items() if path != str(audio) and os.path.exists(path)}
        return {path: stamp for path, stamp in others.items() if os.path.realpath(path) != os.path.realpath(audio)}

    def _place(self, audio: AudioFile) -> str:
        """Choose the name of the audio's embedding. The embedding of other audio is never replaced."""
        own_name = str(self._names[audio.path])
        for choice in self._choices(audio.path):
            entry = self._journal.entries.get(choice)
            if not os.path.lexists(self._file(choice)) or (entry is None and choice == own_name):
                break
            if entry is None:
                continue
            others = self._other_sources(entry, audio.path)
            is_own = str(audio.path) in entry.sources
            if (entry.audio_digest == audio.digest or (is_own and not others)) and not self._is_edited(entry):
                break
            if is_own and others:  # this file has changed, and its twin keeps the embedding
                first = next(iter(others))
                self._journal.add(entry._replace(audio=first, audio_stamp=others.pop(first), twins=others or None))
        return choice

    def _put(self, audio: AudioFile, name: str, file: str, result_digest: str, fingerprint: str) -> JournalEntry:
        """After a kill between any two steps, the name has either no file or the one that the journal describes."""
        earlier, target = self._journal.entries.get(name), self._file(name)
        is_same = earlier and earlier.audio_digest == audio.digest
        twins = self._other_sources(earlier, audio.path) if earlier and is_same else {}
        facts = audio.digest, result_digest, audio.stamp, result_stamp(file), fingerprint
        if name != str(self._names[audio.path]) and not (earlier and str(audio.path) in earlier.sources):
            logger.warning("%s belongs to other audio, so %s goes to %s.", self._names[audio.path], audio.path, name)
        if file != target and os.path.lexists(target):
            self._set_aside(earlier, target)
        entry = self._journal.add(JournalEntry(name, str(audio.path), *facts, twins=twins or None))
        if file != target:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.move(file, target)
        return entry

    def _set_aside(self, entry: JournalEntry | None, file: str) -> None:
        """Keep a replaced embedding until the command ends: when tracks are renumbered, a later one will want it."""
        if entry and entry.result_digest and entry.audio_digest in self._by_content:
            aside = shutil.move(file, f"{self._staged}/{entry.audio_digest}.npy")
            self._by_content[entry.audio_digest].append((entry, aside))
        else:
            os.unlink(file)

    def _remove_empty_folders(self, name: str) -> None:
        with suppress(OSError):
            for parent in list(Path(name).parents)[:-1]:
                (self._output.folder / parent).rmdir()

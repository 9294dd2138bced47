"""Which results an output folder has, and which audio each came from."""

import itertools
import json
import logging
import os
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import append, file_digest, locked, whole_file
from mert_plugin.core.outputs import Output, Provenance, claimed
from mert_plugin.core.parallel import RankInfo
from mert_plugin.prepare.library import find_audio

logger = logging.getLogger(__name__)


# Name the results of audio files, and identify those files by their content.

SAMPLES_COMPARED = 3  # how many results are recomputed to recognise an output that has no record


def output_names(inputs: Sequence[Path]) -> dict[Path, Path]:
    """Map each audio file to a .npy path in the output folder, mirroring the inputs' folder structure."""
    files = []
    for path in inputs:
        found = find_audio(path) if path.is_dir() else [path] if path.exists() else []
        if not found:
            raise UserError(f"There is no audio at {path}. Give audio files, or folders that hold some.")
        files += found
    root = os.path.commonpath([path if path.is_dir() else path.parent for path in inputs])
    relative = {file: file.relative_to(root) for file in files}
    stems = Counter(str(name.with_suffix("")).casefold() for name in relative.values())
    stems.update(str(name).casefold() for name in relative.values() if name.suffix)
    return {  # a.mp3 and a.flac become a.mp3.npy and a.flac.npy
        file: name.with_suffix(".npy") if stems[str(name.with_suffix("")).casefold()] == 1 else Path(f"{name}.npy")
        for file, name in relative.items()
    }


def audio_digest(audio: Path) -> str:
    """Return the file's digest, or "" if it is unreadable, which the decoder then reports."""
    return file_digest(audio) if audio.is_file() and os.access(audio, os.R_OK) else ""


# The journal that says which audio each embedding came from.
# Each rank appends lines of JSON to a file of its own, so no file has two writers. A line describes one .npy file, and
# is written just before that file appears. Of several lines for one name, the newest counts.

SOURCES = ".sources.jsonl"
HIDDEN_FOLDER = ".collection"  # for the fingerprints, the search index and the files of other ranks
_FINGERPRINT_FILE_BYTES = 1 << 25  # a mounted bucket uploads a whole file after each append


class JournalEntry(NamedTuple):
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


def is_intact(entry: JournalEntry, result: str | Path) -> bool:
    """Tell whether the .npy file is as `mert embed` wrote it. It is read only if its stamp has changed."""
    stamp = result_stamp(result)
    return bool(stamp) and (stamp == entry.result_stamp or has_content(result, entry.result_digest))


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


# Decide where each embedding goes, and put it there without replacing anything that is not this command's.


class Survey(NamedTuple):
    outdated: list[tuple[Path, Path]]  # (audio, name) of each file that is new, or may have changed
    unlisted: list[tuple[Path, Path]]  # those of them whose name is taken by a file that the journal does not list
    edited: list[str]


class AudioFile(NamedTuple):
    path: Path
    name: Path
    stamp: str
    digest: str


class EmbeddingFolder:
    def __init__(self, path: Path, journal: Journal, names: Mapping[Path, Path], staged: Path) -> None:
        """`names` has the audio of all ranks. `staged` is this process's folder for unfinished files."""
        self.path, self._journal, self._staged = path, journal, staged
        self._wanted = {str(name) for name in names.values()}
        self._by_content: dict[str, list[tuple[JournalEntry, str]]] = defaultdict(
            list
        )  # entries, and their files' paths

    def _file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _choices(self, audio: Path, name: Path) -> Iterator[str]:
        """Yield `name`, and then the same name in subfolders that are named after the album."""
        yield str(name)
        album = audio.parents[len(name.parts) - 1].name or "audio"
        others = (f"{album}/{name}" if number == 1 else f"{album} {number}/{name}" for number in itertools.count(1))
        yield from (other for other in others if other not in self._wanted)

    def _earlier(self, audio: Path, name: Path) -> JournalEntry | None:
        """Return the entry of an existing embedding that was made from this path."""
        for choice in self._choices(audio, name):
            if not os.path.lexists(self._file(choice)):
                break
            if (entry := self._journal.entries.get(choice)) and str(audio) in entry.sources:
                return entry
        return None

    def survey(self, names: Mapping[Path, Path]) -> Survey:
        """Find out what has to be done for `names`. This changes nothing, and reads no audio."""
        found = Survey([], [], [])
        for audio, name in names.items():
            entry = self._earlier(audio, name)
            stamps = audio_stamp(audio), entry and result_stamp(self._file(entry.name))
            if entry and stamps == (entry.sources[str(audio)], entry.result_stamp):
                continue
            found.outdated.append((audio, name))
            if str(name) not in self._journal.entries and os.path.lexists(self._file(str(name))):
                found.unlisted.append((audio, name))
            if entry and self._is_edited(entry):
                found.edited.append(entry.name)
        self._by_content.clear()
        for entry in self._journal.entries.values() if found.outdated else ():
            if entry.result_digest:  # without it, the entry is from a release that let several models share a folder
                self._by_content[entry.audio_digest].append((entry, self._file(entry.name)))
        return found

    def _is_edited(self, entry: JournalEntry) -> bool:
        """Tell whether someone else has written the file. One that a power cut has truncated is still ours."""
        if not entry.result_digest or is_intact(entry, self._file(entry.name)):
            return False
        from mert_plugin.inference.computing import is_whole

        return is_whole(self._file(entry.name))

    def has_embedded(self, digest: str) -> bool:
        """Tell whether an earlier command embedded audio with these bytes. Any thread may ask."""
        return digest in self._by_content

    def _other_sources(self, entry: JournalEntry, audio: Path) -> dict[str, str]:
        """Return the entry's audio files that still exist, other than `audio` under any path."""
        others = {path: stamp for path, stamp in entry.sources.items() if path != str(audio) and os.path.exists(path)}
        return {path: stamp for path, stamp in others.items() if os.path.realpath(path) != os.path.realpath(audio)}

    def place(self, audio: AudioFile) -> str:
        """Choose the name of the audio's embedding. The embedding of other audio is never replaced."""
        for choice in self._choices(audio.path, audio.name):
            entry = self._journal.entries.get(choice)
            if not os.path.lexists(self._file(choice)) or (entry is None and choice == str(audio.name)):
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

    def reuse(self, audio: AudioFile) -> bool:
        """Give the audio the stored embedding of its bytes. Return False if that is no longer there."""
        name = self.place(audio)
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

    def add(self, audio: AudioFile, name: str, result: Path, fingerprint: bytes) -> None:
        """Move a newly computed `result` to `name`, which `place` has chosen."""
        self._put(audio, name, str(result), file_digest(result), self._journal.add_fingerprint(fingerprint))

    def _put(self, audio: AudioFile, name: str, file: str, result_digest: str, fingerprint: str) -> JournalEntry:
        """After a kill between any two steps, the name has either no file or the one that the journal describes."""
        earlier, target = self._journal.entries.get(name), self._file(name)
        is_same = earlier and earlier.audio_digest == audio.digest
        twins = self._other_sources(earlier, audio.path) if earlier and is_same else {}
        facts = audio.digest, result_digest, audio.stamp, result_stamp(file), fingerprint
        if name != str(audio.name) and not (earlier and str(audio.path) in earlier.sources):
            logger.warning("%s belongs to other audio, so %s goes to %s.", audio.name, audio.path, name)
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
                (self.path / parent).rmdir()


# Let the ranks of one job write to a folder together, while any other `mert embed` waits for them.

_RANKS = f"{HIDDEN_FOLDER}/ranks"  # a lock, and a folder of unfinished files, for each rank


def running_ranks(folder: Path) -> list[Path]:
    """Return the lock of each rank that is writing to the folder."""
    held = []
    for lock in (folder / _RANKS).glob("*.lock"):
        try:
            with locked(lock, wait=False):
                pass
        except BlockingIOError:
            held.append(lock)
    return held


def _unrecorded(output: Output) -> Provenance | None:
    """Recognise a folder of the second release. It has only the journal, so its settings are unknown."""
    return Provenance() if (output.folder / SOURCES).is_file() and not output.other_commands() else None


class Claim:
    """The right to write to a folder. It begins as the only one, and a rank then calls `admit_other_ranks`."""

    def __init__(self, output: Output, lock: Path, folder_lock: ExitStack, rank_lock: ExitStack) -> None:
        self.output, self.staged = output, output.staged
        self._lock, self._folder_lock, self._rank_lock = lock, folder_lock, rank_lock
        self._marks = lock.with_name(lock.name.rpartition("-")[0])  # the job's folder

    def marks(self) -> list[str]:
        return os.listdir(self._marks)

    def add_mark(self, name: str) -> None:
        self._marks.mkdir(parents=True, exist_ok=True)
        (self._marks / name).touch()

    def admit_other_ranks(self) -> None:
        self.staged = self._lock.with_suffix("")
        self.staged.mkdir(parents=True, exist_ok=True)
        self._rank_lock.enter_context(locked(self._lock))
        self._rank_lock.callback(shutil.rmtree, self.staged, ignore_errors=True)
        self._folder_lock.close()

    def remove_files_of_killed_ranks(self) -> None:
        shutil.rmtree(self._lock.parent, ignore_errors=True)


@contextmanager
def claimed_share(folder: Path, command: str, share: RankInfo, job: str) -> Iterator[Claim]:
    """Wait until only other ranks of `job` are writing to the folder, and then claim it."""
    own = folder / _RANKS / f"{job}-{share.rank}.lock"

    def in_the_way() -> list[Path]:
        return [lock for lock in running_ranks(folder) if lock == own or not lock.name.startswith(job)]

    while True:
        for lock in in_the_way():
            logger.warning("Another `mert %s` is writing to %s. Waiting for it.", command, folder)
            with locked(lock):
                pass
        with ExitStack() as rank_lock, ExitStack() as folder_lock:
            output = folder_lock.enter_context(claimed(folder, command, _unrecorded, wait=True))
            if not in_the_way():
                yield Claim(output, own, folder_lock, rank_lock)
                return


def wait_for_torchrun_ranks() -> None:
    """Return once all ranks have finished, because torchrun stops them all as soon as one exits with an error."""
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        import torch.distributed

        torch.distributed.init_process_group("gloo", timeout=timedelta(days=7))
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()

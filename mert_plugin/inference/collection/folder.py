"""Decide where each embedding goes, and put it there without replacing anything that is not this command's."""

import itertools
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mert_plugin.inference.collection.journal import Entry, Journal, audio_stamp, is_intact, result_stamp
from mert_plugin.storage.digests import file_digest

logger = logging.getLogger(__name__)


class Survey(NamedTuple):
    outdated: list[tuple[Path, Path]]  # (audio, name) of each file that is new, or may have changed
    unlisted: list[tuple[Path, Path]]  # those of them whose name is taken by a file that the journal does not list
    edited: list[str]


class Audio(NamedTuple):
    path: Path
    name: Path
    stamp: str
    digest: str


class EmbeddingFolder:
    def __init__(self, path: Path, journal: Journal, names: Mapping[Path, Path], staged: Path) -> None:
        """`names` has the audio of all ranks. `staged` is this process's folder for unfinished files."""
        self.path, self._journal, self._staged = path, journal, staged
        self._wanted = {str(name) for name in names.values()}
        self._by_content: dict[str, list[tuple[Entry, str]]] = defaultdict(list)  # entries, and their files' paths

    def _file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _choices(self, audio: Path, name: Path) -> Iterator[str]:
        """Yield `name`, and then the same name in subfolders that are named after the album."""
        yield str(name)
        album = audio.parents[len(name.parts) - 1].name or "audio"
        others = (f"{album}/{name}" if number == 1 else f"{album} {number}/{name}" for number in itertools.count(1))
        yield from (other for other in others if other not in self._wanted)

    def _earlier(self, audio: Path, name: Path) -> Entry | None:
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

    def _is_edited(self, entry: Entry) -> bool:
        """Tell whether someone else has written the file. One that a power cut has truncated is still ours."""
        if not entry.result_digest or is_intact(entry, self._file(entry.name)):
            return False
        from mert_plugin.inference.collection.results import is_whole

        return is_whole(self._file(entry.name))

    def has_embedded(self, digest: str) -> bool:
        """Tell whether an earlier command embedded audio with these bytes. Any thread may ask."""
        return digest in self._by_content

    def _other_sources(self, entry: Entry, audio: Path) -> dict[str, str]:
        """Return the entry's audio files that still exist, other than `audio` under any path."""
        others = {path: stamp for path, stamp in entry.sources.items() if path != str(audio) and os.path.exists(path)}
        return {path: stamp for path, stamp in others.items() if os.path.realpath(path) != os.path.realpath(audio)}

    def place(self, audio: Audio) -> str:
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

    def reuse(self, audio: Audio) -> bool:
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

    def add(self, audio: Audio, name: str, result: Path, fingerprint: bytes) -> None:
        """Move a newly computed `result` to `name`, which `place` has chosen."""
        self._put(audio, name, str(result), file_digest(result), self._journal.add_fingerprint(fingerprint))

    def _put(self, audio: Audio, name: str, file: str, result_digest: str, fingerprint: str) -> Entry:
        """After a kill between any two steps, the name has either no file or the one that the journal describes."""
        earlier, target = self._journal.entries.get(name), self._file(name)
        is_same = earlier and earlier.audio_digest == audio.digest
        twins = self._other_sources(earlier, audio.path) if earlier and is_same else {}
        facts = audio.digest, result_digest, audio.stamp, result_stamp(file), fingerprint
        if name != str(audio.name) and not (earlier and str(audio.path) in earlier.sources):
            logger.warning("%s belongs to other audio, so %s goes to %s.", audio.name, audio.path, name)
        if file != target and os.path.lexists(target):
            self._set_aside(earlier, target)
        entry = self._journal.add(Entry(name, str(audio.path), *facts, twins=twins or None))
        if file != target:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.move(file, target)
        return entry

    def _set_aside(self, entry: Entry | None, file: str) -> None:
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

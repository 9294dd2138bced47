"""The files beside the CSV file of `mert predict`: beats, segments and plots."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mert_plugin.music.segments import Segment
from mert_plugin.storage.digests import file_digest
from mert_plugin.storage.writes import whole_file

logger = logging.getLogger(__name__)

_LONGEST_STEM_BYTES = 200


def times_text(times: Iterable[float]) -> bytes:
    """One time on each line, which Sonic Visualiser imports as time instants and Audacity as point labels."""
    return "".join(f"{time:.3f}\n" for time in times).encode()


def segments_text(segments: Iterable[Segment]) -> bytes:
    """A .lab file. Its fields are separated by tabs, because Audacity needs those."""
    return "".join(f"{start:.3f}\t{end:.3f}\t{' '.join(label.split())}\n" for start, end, label in segments).encode()


class AnnotationFolder:
    """It replaces only files that it wrote for the same row and that nobody has edited. Other names get a number."""

    def __init__(self, table: Path, written: Mapping[str, Mapping[str, list[str]]]) -> None:
        self._folder = table.with_name(f"{table.stem}_files")
        self.written = {row: dict(files) for row, files in written.items()}  # by row and suffix, a name and a digest
        self._taken = {name.casefold() for files in written.values() for name, _ in files.values()}
        self._untried: dict[str, Iterator[str]] = {}  # by the name that a file would like
        self._freed: dict[tuple[str, str], str] = {}  # by row and suffix, a name that it should get back

    def has(self, row: str, suffixes: Iterable[str]) -> bool:
        files = self.written.get(row, {})
        return all(suffix in files and (self._folder / files[suffix][0]).is_file() for suffix in suffixes)

    def forget(self, row: str) -> None:
        """Delete a row's files, unless they have been edited."""
        for suffix, (name, digest) in self.written.pop(row, {}).items():
            self._freed[row, suffix] = Path(name).name
            self._taken.discard(name.casefold())
            if not (path := self._folder / Path(name).name).is_file():
                continue
            if file_digest(path) == digest:
                path.unlink()
            else:
                logger.warning("%s has a new prediction or none, so no row names your edited file %s now.", row, path)

    def rename(self, former: str, row: str) -> None:
        """Give a row the files of its former name, with any corrections."""
        self.forget(row)
        if former in self.written:
            self.written[row] = self.written.pop(former)

    def write(self, row: str, audio: Path, suffix: str, content: bytes) -> str:
        """Write one of a row's files unless it is there, and return its path relative to the CSV file."""
        if not self.has(row, [suffix]):
            self._write(row, audio, suffix, content)
        path = f"{self._folder.name}/{self.written[row][suffix][0]}"
        return path if path[0].isalnum() else f"./{path}"  # never a formula

    def _write(self, row: str, audio: Path, suffix: str, content: bytes) -> None:
        if earlier := self.written.get(row, {}).get(suffix):  # it has been deleted
            self._taken.discard(earlier[0].casefold())
            self._freed[row, suffix] = Path(earlier[0]).name
        stem = os.fsencode(audio.stem)[:_LONGEST_STEM_BYTES].decode(errors="ignore")
        names = itertools.chain([stem + suffix], (f"{stem}_{n}{suffix}" for n in itertools.count(2)))
        freed = filter(None, [self._freed.pop((row, suffix), None)])
        names = itertools.chain(freed, self._untried.setdefault(stem + suffix, names))
        path = self._folder / next(name for name in names if self._is_free(name, content))
        self._folder.mkdir(exist_ok=True)
        with whole_file(path, sync=False) as file:
            file.write(content)
        self._taken.add(path.name.casefold())
        self.written.setdefault(row, {})[suffix] = [path.name, file_digest(path)]

    def _is_free(self, name: str, content: bytes) -> bool:
        """A file with the same content was left by a command that was killed before it could record it."""
        if name.casefold() in self._taken:
            return False
        return not os.path.lexists(path := self._folder / name) or (path.is_file() and path.read_bytes() == content)

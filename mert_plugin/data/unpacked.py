"""A manifest, `SPLIT.tsv`, with an index for random access."""

import hashlib
import os
import re
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import numpy as np

from mert_plugin.core.files import open_text, write_text
from mert_plugin.core.urls import Location
from mert_plugin.data.caches import cached_index, mapped
from mert_plugin.data.layout import parse_manifest

_PREPARED_SEGMENT = re.compile(r"(?s)((?:.*/)?[0-9a-f]{2}/[^/]+-[0-9a-f]{12}(?:-\d+)?/)\d+\.(?:flac|wav)")


def track_folder_of(name: str) -> str | None:
    """The folder of a segment that `mert prepare` wrote, which holds one track. None for another tool's clip."""
    match = _PREPARED_SEGMENT.fullmatch(name)
    return match[1].removesuffix("/") if match else None


class AnyManifest(Protocol):
    """The clips of a split, from a manifest file or from the index of a packed corpus."""

    samples: np.ndarray  # the length of each clip

    @property
    def path(self) -> Location: ...

    def __len__(self) -> int: ...

    def content(self) -> str: ...

    def name(self, row: int) -> str: ...

    def audio(self, row: int) -> str: ...

    def track_rows(self, row: int) -> range: ...

    def where(self, row: int) -> str: ...


class Manifest:
    """The rows of a manifest file. They are memory-mapped, so that a million rows cost little in each loader worker."""

    def __init__(self, path: Path, home: Path | None = None) -> None:
        """A relative audio root starts at `home`, by default the folder of the file."""
        self.path = path
        index = cached_index(path, None, lambda folder: _index(path, folder))
        self.root = (home or path.parent) / os.path.expanduser(os.fsdecode((index / "root").read_bytes()))
        self._names = mapped(index / "names", np.uint8)
        self._ends, self.samples, self.lines = mapped(index / "rows", np.int64).reshape(-1, 3).T

    def __len__(self) -> int:
        return len(self.samples)

    def content(self) -> str:
        """A digest of the names and lengths. The root may differ between machines."""
        return hashlib.sha256(self._names.tobytes() + self.samples.tobytes()).hexdigest()

    def name(self, row: int) -> str:
        return os.fsdecode(self._names[self._ends[row - 1] if row else 0 : self._ends[row]].tobytes())

    def audio(self, row: int) -> str:
        return os.path.join(self.root, self.name(row))

    def track_rows(self, row: int) -> range:
        """`mert prepare` gives each track a folder of its own. Other tools' clips are each taken for a track."""
        first, end = row, row + 1
        if folder := track_folder_of(self.name(row)):
            while first and self.name(first - 1).startswith(f"{folder}/"):
                first -= 1
            while end < len(self) and self.name(end).startswith(f"{folder}/"):
                end += 1
        return range(first, end)

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"


def write_manifest(path: Path, root: str, rows: Iterable[tuple[str, int]]) -> None:
    write_text(path, f"{root}\n" + "".join(f"{name}\t{samples}\n" for name, samples in rows))


def _index(path: Path, folder: Path) -> None:
    index, end = array("q"), 0
    with open_text(path) as file, open(folder / "names", "wb") as names:
        root, rows = parse_manifest(path, file)
        for name, samples, number in rows:
            end += names.write(os.fsencode(name))
            index.extend((end, samples, number))
    (folder / "root").write_bytes(os.fsencode(root))
    (folder / "rows").write_bytes(index.tobytes())

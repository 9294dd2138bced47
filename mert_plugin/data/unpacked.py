"""A corpus as plain files in a folder, as fairseq has them: clips, manifests, label files and dictionaries."""

import functools
import hashlib
import itertools
import os
import random
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mert_plugin.config.run import shard_names
from mert_plugin.config.task import TaskOptions, teacher_name
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import file_digest, open_text, read_json, write_text
from mert_plugin.core.urls import Location
from mert_plugin.data.caches import cached_index, mapped
from mert_plugin.data.corpus import TOLERANCE_SECONDS, ClipIndex, Corpus, CorpusSize, Split
from mert_plugin.data.generations import RECORD, Snapshot
from mert_plugin.data.labels import LabelFiles, Labels, LabelStore
from mert_plugin.data.layout import UNFINISHED, Layout
from mert_plugin.data.provenance import TEACHERS_FOLDER, identities, lines_file
from mert_plugin.dsp.clips import ClipError, check_level, open_clip, read_into

_PREPARED_SEGMENT = re.compile(r"(?s)((?:.*/)?[0-9a-f]{2}/[^/]+-[0-9a-f]{12}(?:-\d+)?/)\d+\.(?:flac|wav)")
_PREPARED_CLIP = re.compile(r"(?s)(.*)/audio/[0-9a-f]{2}/[^/]+/\d+\.(?:flac|wav)")
# A count of samples, also as pandas and NumPy write a whole number; but not 24.000, which may mean thousands.
_COUNT = re.compile(r"[0-9]+(\.0|(\.[0-9]+)?[eE]\+?[0-9]+)?")
_MOST_SAMPLES = 1e12
_SAMPLED_ROWS, _SAMPLED_FILES = 20_000, 64  # for a plan
_MOST_DIGESTED_BYTES = 16 << 20  # a larger file is known by its size
_MOST_TRACED = 2000  # clips, to the corpus that holds their audio


class UnpackedCorpus(Corpus):
    data: Path
    is_managed = True

    def __init__(self, options: TaskOptions) -> None:
        super().__init__(options)
        self._layout = Layout(self.data, self._label_dir or self.data, options.numpy_memmap_label)

    @classmethod
    def holds(cls, data: Location) -> bool:
        return isinstance(data, Path)

    @functools.cached_property
    def _at_start(self) -> Snapshot:
        return Snapshot(self.data)

    @functools.cached_property
    def labels(self) -> LabelStore:
        return LabelFiles(self._layout.label_dir, self._layout.numpy_labels, lambda path: self._at_start(path))

    def splits_found(self) -> list[str]:
        return self._layout.splits_found()

    def manifest(self, name: str) -> "Manifest":
        return Manifest(self._at_start(self._layout.manifest(name)), self.data)

    def read_into(self, out: np.ndarray, manifest: "Manifest", row: int, start: int) -> None:
        read_into(out, manifest.audio(row), start, self.options.sample_rate)

    def check_clip(self, manifest: "Manifest", row: int) -> None:
        with open_clip(manifest.audio(row), self.options.sample_rate) as clip:
            if not 0 <= clip.frames - manifest.samples[row] <= TOLERANCE_SECONDS * clip.samplerate:
                raise ClipError(f"it has {clip.frames} samples, but the manifest says {manifest.samples[row]}")
            if clip.subtype in ("FLOAT", "DOUBLE"):
                clip.seek(max(0, clip.frames - clip.samplerate) // 2)
                check_level(clip.read(clip.samplerate, dtype="float32"))

    def size(self, splits: Sequence[str]) -> CorpusSize:
        sizes = [_estimated_size(self._layout.manifest(split)) for split in splits]
        return sizes[0]._replace(clips=sum(each.clips for each in sizes), samples=sum(each.samples for each in sizes))

    def identity(self) -> object:
        sizes = {file: file.stat().st_size for file in self.data.glob("[!.]*") if file.is_file()}
        return {file.name: file_digest(file) if size <= _MOST_DIGESTED_BYTES else size for file, size in sizes.items()}

    def version(self) -> object:
        files = [self.data / RECORD, *map(self._layout.manifest, self.splits_found())]
        return [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files if file.is_file()]

    def track_key(self, track: Any) -> str:
        return str(track.place)

    def _require_splits(self, train: str, shards: int, valid_splits: list[str]) -> None:
        for option, path in (("task.data", self.data), ("task.label_dir", self._layout.label_dir)):
            if path.is_file():
                raise UserError(f"{path} is a file. Give the folder that holds it: {option}={path.parent}")
        if not self.data.is_dir():
            raise UserError(f"There is no corpus at {self.data}. Make one with `mert prepare SOURCE DATA`.")
        if (self.data / UNFINISHED).exists():
            raise UserError(f"`mert prepare` has not finished changing {self.data}. Wait for it, or run it again.")
        for split in [*shard_names(train, shards), *valid_splits]:
            if not (file := self._layout.manifest(split)).is_file():
                raise UserError(f"{file} is missing. {self._manifest_fix(split, train, valid_splits)}")

    def _manifest_fix(self, split: str, train: str, valid_splits: list[str]) -> str:
        if split in valid_splits:
            return "Add it, or train with dataset.disable_validation=true."
        found = self.splits_found()
        if counts := [n for n in self._layout.shard_counts_found(train) if set(shard_names(train, n)) <= set(found)]:
            return f"The corpus has {counts[0]} shards: set task.sharding_data={counts[0]}."
        if self._layout.manifest(train).is_file():
            return "Write the shards with `mert prepare SOURCE DATA --shards N`, or set task.sharding_data=-1."
        return f"Manifests found: {listed(found) or 'none'}. `mert prepare SOURCE DATA` writes them."

    @functools.cached_property
    def _check_teacher(self) -> "_TeacherCheck":
        return _TeacherCheck(self._layout.label_dir, self._identities)

    def _read_split(self, name: str) -> Split:
        """Read a split, and read it again if its files were replaced meanwhile."""
        paths = [self._layout.manifest(name), *(self._layout.labels(name, label) for label in self.symbols)]
        while True:
            places = list(map(self._at_start, paths))
            try:
                split = super()._read_split(name)
                for label, lines in zip(self.symbols, split.labels):
                    self._check_teacher(label, lines, split.manifest)
            except UserError:
                if places == list(map(self._at_start, paths)):
                    raise
            else:
                if places == list(map(self._at_start, paths)):
                    return split


class Manifest(ClipIndex):
    """`SPLIT.tsv`: the audio root, then `relative/path<TAB>samples` for each clip.

    Its rows are memory-mapped, so that a million of them cost little in each loader worker.
    """

    path: Path

    def __init__(self, path: Path, home: Path | None = None) -> None:
        """A relative audio root starts at `home`, by default the folder of the file."""
        index = cached_index(path, None, lambda folder: _index(path, folder))
        self.root = (home or path.parent) / os.path.expanduser(os.fsdecode((index / "root").read_bytes()))
        self._names = mapped(index / "names", np.uint8)
        self._ends, samples, self.lines = mapped(index / "rows", np.int64).reshape(-1, 3).T
        super().__init__(path, samples)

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

    def tracks(self) -> Iterator[tuple[str, range]]:
        """The key is the folder of a prepared track, and else the name of the clip."""
        row = 0
        while row < len(self):
            rows, name = self.track_rows(row), self.name(row)
            yield track_folder_of(name) or name, rows
            row = rows.stop

    def track_digests(self, key: str, rows: range) -> tuple[str, ...]:
        """The digest of a prepared track's samples, and else the real path of the clip."""
        if track_folder_of(path := os.path.realpath(self.audio(rows.start))):
            with suppress(UserError, KeyError, TypeError):
                return (str(read_json(Path(path).with_name("track.json"))["content"]),)
        return (path,)


def track_folder_of(name: str) -> str | None:
    """The folder of a segment that `mert prepare` wrote, which holds one track. None for another tool's clip."""
    match = _PREPARED_SEGMENT.fullmatch(name)
    return match[1].removesuffix("/") if match else None


def write_manifest(path: Path, root: str, rows: Iterable[tuple[str, int]]) -> None:
    write_text(path, f"{root}\n" + "".join(f"{name}\t{samples}\n" for name, samples in rows))


def _index(path: Path, folder: Path) -> None:
    index, end = array("q"), 0
    with open_text(path) as file, open(folder / "names", "wb") as names:
        root, rows = _parse_manifest(path, file)
        for name, samples, number in rows:
            end += names.write(os.fsencode(name))
            index.extend((end, samples, number))
    (folder / "root").write_bytes(os.fsencode(root))
    (folder / "rows").write_bytes(index.tobytes())


def _estimated_size(path: Path) -> CorpusSize:
    """The size of a manifest by its first rows, so that a plan need not wait for an index."""
    with open_text(path) as file:
        root, rows = _parse_manifest(path, file)
        first = [(name, samples) for name, samples, _ in itertools.islice(rows, _SAMPLED_ROWS)]
        share = file.buffer.tell() / path.stat().st_size if len(first) == _SAMPLED_ROWS else 1.0  # type: ignore[attr-defined]
    chosen = random.sample(first, min(len(first), _SAMPLED_FILES))  # others each time, since reading them caches them
    files = [(path.parent / os.path.expanduser(root) / name, samples) for name, samples in chosen if samples]
    return CorpusSize(len(first) / share, sum(samples for _, samples in first) / share, files=files)


def _parse_manifest(path: Path, lines: Iterable[str]) -> tuple[str, Iterator[tuple[str, int, int]]]:
    """The audio root, and then the name, the samples and the line number of each clip."""
    numbered = ((number, text) for number, line in enumerate(lines, start=1) if (text := line.strip()))
    number, root = next(numbered, (0, ""))
    if not root:
        raise UserError(f"{path} is empty. It needs the audio folder, then a `path<TAB>samples` line for each clip.")
    if "\t" in root or "\0" in root:
        raise UserError(
            f"{path}, line {number}: expected the audio folder, found {root[:80]!r}. "
            "Put the folder on a line of its own above the clips."
        )

    def rows() -> Iterator[tuple[str, int, int]]:
        for number, line in numbered:
            if (row := _row(line)) is None or "\0" in line:
                raise UserError(
                    f"{path}, line {number}: expected a path, a tab and a count of samples, found {line[:120]!r}."
                )
            yield *row, number

    return _unquoted(root), rows()


def _row(line: str) -> tuple[str, int] | None:
    fields = re.split(r"\s*\t\s*", line) if "\t" in line else line.rsplit(None, 1)
    if len(fields) != 2:
        return None
    name, samples = map(_unquoted, fields)
    if not _COUNT.fullmatch(samples) or not (count := float(samples)).is_integer() or count > _MOST_SAMPLES:
        return None
    return name, int(count)


def _unquoted(field: str) -> str:
    field = field.strip()
    return field[1:-1].replace('""', '"').strip() if len(field) > 1 and field[0] == field[-1] == '"' else field


class _TeacherCheck:
    """Refuses label files whose lines come from several teachers, as those of corpora joined by hand may."""

    def __init__(self, corpus: Path, own: Mapping[str, str]) -> None:
        self._corpus = corpus
        self._first = {label: (identity, corpus) for label, identity in own.items()}

    def __call__(self, label: str, labels: Labels, manifest: ClipIndex) -> None:
        if labels.digests is None:
            return
        unexplained, is_recorded = np.ones(len(manifest), bool), False
        if label in self._first and (file := lines_file(self._corpus, label, self._first[label][0])).is_file():
            unexplained, is_recorded = ~np.isin(labels.digests, np.load(file)), True
        for corpus, rows in self._other_corpora(manifest, np.flatnonzero(unexplained)).items():
            if (identity := identities(corpus, [label]).get(label)) is None:
                continue
            file = lines_file(corpus, label, identity)
            theirs = (
                np.isin(labels.digests, np.load(file)) if file.is_file() else np.isin(np.arange(len(manifest)), rows)
            )
            if not (theirs & unexplained).any():
                continue  # only its audio is borrowed
            first_identity, first_corpus = self._first.setdefault(label, (identity, corpus))
            if identity != first_identity and (file.is_file() or first_corpus != self._corpus):
                raise self._mixed(label, labels.where(rows[0]), f"of {corpus}, not that of {first_corpus}")
            unexplained &= ~theirs
        if is_recorded and unexplained.any():
            where = labels.where(int(np.argmax(unexplained)))
            raise self._mixed(label, where, f"that is not the one in {self._corpus / TEACHERS_FOLDER}")

    def _other_corpora(self, manifest: ClipIndex, rows: np.ndarray) -> dict[Path, list[int]]:
        """The other prepared corpora that hold the audio of `rows`, going by an even sample of them."""
        found: dict[str, list[int]] = {}
        for row in rows[:: max(1, len(rows) // _MOST_TRACED)].tolist():
            if match := _PREPARED_CLIP.fullmatch(manifest.audio(row)):
                found.setdefault(match[1], []).append(row)
        return {Path(name): rows for name, rows in found.items() if Path(name).resolve() != self._corpus.resolve()}

    def _mixed(self, label: str, where: str, whose: str) -> UserError:
        return UserError(
            f"{where} comes from a teacher {whose}, so its codes mean something else. Were two corpora joined? "
            f"Label all clips with one: `mert prepare DATA --teacher {teacher_name(label)}`, with no other "
            f"{label} files in DATA; or link to all the music from one folder, and prepare that."
        )

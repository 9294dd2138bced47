"""Where the files of a corpus lie, and the text of its manifests and dictionaries.

This imports no NumPy, so the launcher can use it.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mert_plugin.config.paths import absolute, decode_path
from mert_plugin.config.run import RunConfig, shard_names
from mert_plugin.config.task import SPECIAL_SYMBOLS, TaskOptions, teacher_name
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.files import digest, file_digest, node_cache_folder, open_text, whole_file, write_text
from mert_plugin.core.stores import Store, store_at
from mert_plugin.core.urls import Location, Url
from mert_plugin.data.generations import Generation, generation_numbers, read_generation, read_stored_file

# Where the files of a corpus lie. Needs nothing but the standard library, so the launcher can use it.

UNFINISHED = ".unfinished"  # while `mert prepare` replaces files one by one, for lack of links


def natural_order(name: str) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def labels_override(names: list[str]) -> str:
    return f"task.labels=[{','.join(names)}]"


@dataclass(frozen=True)
class Layout:
    data: Path
    label_dir: Path
    numpy_labels: bool = False

    @classmethod
    def of(cls, options: TaskOptions) -> "Layout":
        data, label_dir = (absolute(decode_path(path)) for path in (options.data, options.label_dir or options.data))
        return cls(data, label_dir, options.numpy_memmap_label)

    def manifest(self, split: str) -> Path:
        return self.data / f"{split}.tsv"

    def labels(self, split: str, label: str) -> Path:
        return self.label_dir / f"{split}.{label}{'.npy' if self.numpy_labels else ''}"

    def dictionary(self, label: str) -> Path:
        return self.label_dir / f"dict.{label}.txt"

    def splits_found(self) -> list[str]:
        names = [path.stem for path in self.data.glob("*.tsv") if not path.name.startswith(".") and path.exists()]
        return sorted(names, key=natural_order)

    def shard_counts_found(self, split: str) -> list[int]:
        matches = (re.fullmatch(rf"{re.escape(split)}_\d+_(\d+)", name) for name in self.splits_found())
        return sorted({int(match[1]) for match in matches if match})

    def labels_found(self, split: str) -> list[str]:
        """The label sets that have a file for `split`, in this layout's format."""
        files = self.label_dir.glob(f"{split}.*")
        names = [file.name.removeprefix(f"{split}.") for file in files if file.exists()]
        names = [name.removesuffix(".npy") for name in names if name.endswith(".npy") == self.numpy_labels]
        leftovers = ("tsv", ".tsv", ".bak", ".orig", "~")
        return sorted((name for name in names if not name.endswith(leftovers)), key=natural_order)

    def require(self, train: str, shards: int, valid_splits: list[str], labels: list[str]) -> None:
        """Refuse a corpus that lacks a file, and say what it has instead."""
        for option, path in (("task.data", self.data), ("task.label_dir", self.label_dir)):
            if path.is_file():
                raise UserError(f"{path} is a file. Give the folder that holds it: {option}={path.parent}")
        if not self.data.is_dir():
            raise UserError(f"There is no corpus at {self.data}. Make one with `mert prepare SOURCE DATA`.")
        if (self.data / UNFINISHED).exists():
            raise UserError(f"`mert prepare` has not finished changing {self.data}. Wait for it, or run it again.")
        splits = [*shard_names(train, shards), *valid_splits]
        for split in splits:
            if not self.manifest(split).is_file():
                raise UserError(f"{self.manifest(split)} is missing. {self._manifest_fix(split, train, valid_splits)}")
        self.require_labels(splits, labels)

    def require_labels(self, splits: list[str], labels: list[str]) -> None:
        for split in splits:
            for label in labels:
                if not self.labels(split, label).is_file():
                    raise UserError(f"{self.labels(split, label)} is missing. {self._label_fix(split, label)}")
        for label in labels:
            if not self.dictionary(label).is_file():
                raise UserError(f"{self.dictionary(label)} is missing. {_DICTIONARY_FIX}")

    def _manifest_fix(self, split: str, train: str, valid_splits: list[str]) -> str:
        if split in valid_splits:
            return "Add it, or train with dataset.disable_validation=true."
        counts = [n for n in self.shard_counts_found(train) if set(shard_names(train, n)) <= set(self.splits_found())]
        if counts:
            return f"The corpus has {counts[0]} shards: set task.sharding_data={counts[0]}."
        if self.manifest(train).is_file():
            return "Write the shards with `mert prepare SOURCE DATA --shards N`, or set task.sharding_data=-1."
        return f"Manifests found: {listed(self.splits_found()) or 'none'}. `mert prepare SOURCE DATA` writes them."

    def _label_fix(self, split: str, label: str) -> str:
        if label in Layout(self.data, self.label_dir, not self.numpy_labels).labels_found(split):
            return f"It is there in the other format: set task.numpy_memmap_label={str(not self.numpy_labels).lower()}."
        teacher = teacher_name(label)
        make = f"`mert prepare DATA --teacher {teacher if teacher in ('encodec', 'kmeans') else 'melrvq'}`"
        found = self.labels_found(split)
        if not found:
            return (
                f"No labels were found. Make some with {make}, or use labels that need no files: 'task.labels=[rq_0]'."
            )
        fix = f"Labels found: {', '.join(found)}. Train on them with '{labels_override(found)}', or run {make}."
        bare = [name for name in found if not self.dictionary(name).is_file()]
        return fix + (f" There is no dict.LABEL.txt for {listed(bare)}. {_DICTIONARY_FIX}" if bare else "")


_DICTIONARY_FIX = (
    "A dictionary has one `symbol count` line for each symbol; for the codes 0 to 1023: "
    "seq 0 1023 | sed 's/$/ 1/' > dict.LABEL.txt"
)


# The text of `SPLIT.tsv`: the audio root, then `relative/path<TAB>samples` for each clip. It needs no NumPy.

# Also as pandas and NumPy write a whole number, but not 24.000, which may mean thousands.
_COUNT = re.compile(r"[0-9]+(\.0|(\.[0-9]+)?[eE]\+?[0-9]+)?")
_MOST_SAMPLES = 1e12
_SAMPLED_ROWS = 20_000


def _unquoted(field: str) -> str:
    field = field.strip()
    return field[1:-1].replace('""', '"').strip() if len(field) > 1 and field[0] == field[-1] == '"' else field


def _row(line: str) -> tuple[str, int] | None:
    fields = re.split(r"\s*\t\s*", line) if "\t" in line else line.rsplit(None, 1)
    if len(fields) != 2:
        return None
    name, samples = map(_unquoted, fields)
    if not _COUNT.fullmatch(samples) or not (count := float(samples)).is_integer() or count > _MOST_SAMPLES:
        return None
    return name, int(count)


def parse_manifest(path: Path, lines: Iterable[str]) -> tuple[str, Iterator[tuple[str, int, int]]]:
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


class ManifestStart(NamedTuple):
    root: Path
    rows: list[tuple[str, int]]  # name and samples
    share: float  # of the file that they fill


def manifest_start(path: Path) -> ManifestStart:
    """The first rows, for an estimate that need not wait for an index."""
    with open_text(path) as file:
        root, rows = parse_manifest(path, file)
        first = [(name, samples) for name, samples, _ in itertools.islice(rows, _SAMPLED_ROWS)]
        share = file.buffer.tell() / path.stat().st_size if len(first) == _SAMPLED_ROWS else 1.0  # type: ignore[attr-defined]
    return ManifestStart(path.parent / os.path.expanduser(root), first, share)


# `dict.LABEL.txt`: one `symbol count` line for each symbol. A symbol's place gives its embedding row.


def read_dictionary(path: Path, labels: Path) -> list[str]:
    """The symbol of each row, fairseq's special ones first. `labels` is the file that errors name beside it."""
    lines = dict.fromkeys(SPECIAL_SYMBOLS, 0)
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            fields = line.split()
            if not fields:
                continue
            if len(fields) != 2 or not fields[1].removeprefix("-").isdecimal():
                raise UserError(
                    f"{path}, line {number}: expected `symbol count`, found {line.strip()[:40]!r}. "
                    f"{_label_file_hint(fields, labels, lines)}Write one line for each symbol of {labels}."
                )
            if fields[0] in lines:
                first = f"also on line {lines[fields[0]]}" if lines[fields[0]] else "one that fairseq adds itself"
                raise UserError(f"{path}, line {number}: the symbol {fields[0]!r} is {first}. Remove this line.")
            lines[fields[0]] = number
    if len(lines) - len(SPECIAL_SYMBOLS) < 2:
        raise UserError(
            f"{path} {'is empty' if len(lines) == len(SPECIAL_SYMBOLS) else 'has only one symbol'}, so the loss would "
            f"fall to zero with nothing learnt. Write a `symbol count` line for each symbol of {labels}."
        )
    return list(lines)


def dictionary_text(counts: Iterable[int]) -> str:
    """Every code in numeric order, used or not, so that rows stay where they are when a corpus grows."""
    return "".join(f"{code} {count}\n" for code, count in enumerate(counts))


def write_dictionary(path: Path, counts: Iterable[int]) -> None:
    write_text(path, dictionary_text(counts))


def _label_file_hint(fields: list[str], labels: Path, known: dict[str, int]) -> str:
    if len(fields) <= 3 or not labels.is_file():
        return ""
    with open_text(labels) as file:
        unknown = next((symbol for symbol in file.read(1000).split() if symbol not in known), None)
    return f"This looks like a label file: every label would be unknown, beginning with the symbol {unknown!r}. "


# What a packed corpus holds, and which kind of corpus lies at a location. The launcher needs it without NumPy.


class PackedLayout:
    """Reads nothing until it is asked, and then stays with the generation that was the newest."""

    def __init__(self, data: Location, label_files: Layout | None = None) -> None:
        """`label_files` is the folder of `task.label_dir`, whose labels then take the place of the packed ones."""
        self.data, self.label_files = data, label_files
        self.numpy_labels = label_files is not None and label_files.numpy_labels

    @functools.cached_property
    def store(self) -> Store:
        return store_at(self.data)

    @functools.cached_property
    def generation(self) -> Generation:
        if (generation := read_generation(self.store)) is not None:
            return generation
        if self.store.stat("train.tsv"):
            raise UserError(
                f"{self.data} holds a corpus that is not packed, and only a packed one can be read from a URL. "
                "Pack it with `mert prepare SOURCE DATA --pack` and upload that, or mount the bucket as a folder."
            )
        raise UserError(f"There is no corpus at {self.data}. Make one with `mert prepare SOURCE {self.data}`.")

    def _local_copy(self, names: list[str]) -> Path:
        """A folder on this node with these small files of the generation, under their usual names."""
        files = self.generation.files
        folder = node_cache_folder() / "corpora" / digest([(name, files.get(name)) for name in names])
        try:
            for name in (name for name in names if name in files):
                if not (folder / name).is_file() or file_digest(folder / name) != Path(files[name]).stem:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with whole_file(folder / name, sync=False) as file:
                        file.write(read_stored_file(self.store, files[name]))
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Set TMPDIR to another folder.") from None
        return folder

    @functools.cached_property
    def label_dir(self) -> Path:
        """A local folder that holds the files of the teachers."""
        if self.label_files:
            return self.label_files.label_dir
        return self._local_copy(sorted(name for name in self.generation.files if "/" in name))

    def dictionary(self, label: str) -> Path:
        name = f"dict.{label}.txt"
        return self.label_files.dictionary(label) if self.label_files else self._local_copy([name]) / name

    def labels(self, split: str, label: str) -> Path:
        """The label file in `task.label_dir`. For packed labels, only a name for messages."""
        return self.label_files.labels(split, label) if self.label_files else Path(f"{split}.{label}")

    def identities(self) -> dict[str, str]:
        """The identity of the teacher of each packed label set."""
        return {label: teacher.identity for teacher in self.generation.teachers.values() for label in teacher.sets}

    def shard_counts_found(self, split: str) -> list[int]:
        return [self.generation.shards] if split == "train" and self.generation.shards else []

    def splits_found(self) -> list[str]:
        shards = [name for count in self.shard_counts_found("train") for name in shard_names("train", count)]
        return sorted({*self.generation.splits, *shards}, key=natural_order)

    def labels_found(self, split: str) -> list[str]:
        return (
            self.label_files.labels_found(split) if self.label_files else sorted(self.identities(), key=natural_order)
        )

    def require(self, train: str, shards: int, valid_splits: list[str], labels: list[str]) -> None:
        """Refuse a corpus that lacks a split or a label set, and say what it has instead."""
        splits, found = [*shard_names(train, shards), *valid_splits], self.splits_found()
        for split in (split for split in splits if split not in found):
            fix = f"It has {listed(found)}."
            if split in valid_splits:
                fix += " To go on without validation, set dataset.disable_validation=true."
            elif shards > 0:
                fix += f" Set task.sharding_data={self.generation.shards or -1}."
            raise UserError(f"{self.data} has no split {split}. {fix}")
        if self.label_files:
            self.label_files.require_labels(splits, labels)
            return
        for label in (label for label in labels if label not in self.identities()):
            fix = f"Make some with `mert prepare {self.data} --teacher melrvq`, or set 'task.labels=[rq_0]'."
            if known := self.labels_found(train):
                fix = f"Labels found: {', '.join(known)}. Train on them with '{labels_override(known)}'."
            raise UserError(f"{self.data} has no labels {label}. {fix}")


AnyLayout = Layout | PackedLayout


def layout_at(data: Location, label_dir: Path | None = None, numpy_labels: bool = False) -> AnyLayout:
    """A corpus at a URL is always packed. Nothing is fetched from there yet."""
    if isinstance(data, Path):
        with suppress(OSError):
            if generation_numbers(store_at(data)):
                has_own = label_dir is None or label_dir.resolve() == data.resolve()
                return PackedLayout(data, None if has_own else _label_files(label_dir, numpy_labels))
        return Layout(data, label_dir or data, numpy_labels)
    return PackedLayout(data, _label_files(label_dir, numpy_labels))


def _label_files(folder: Path | None, numpy_labels: bool) -> Layout | None:
    return None if folder is None else Layout(folder, folder, numpy_labels)


def layout_of(options: TaskOptions) -> AnyLayout:
    """The layout of `task.data`, with the labels of `task.label_dir`."""
    label_dir = absolute(decode_path(options.label_dir)) if options.label_dir else None
    return layout_at(options.corpora[0], label_dir, options.numpy_memmap_label)


def layouts_of(options: TaskOptions) -> list[AnyLayout]:
    """The layouts of all corpora of a run."""
    return [layout_of(options), *(layout_at(data, None, options.numpy_memmap_label) for data in options.corpora[1:])]


def is_remote(layout: AnyLayout) -> bool:
    return isinstance(layout.data, Url)


def require_corpus(run: RunConfig) -> None:
    task = run.task
    first, *others = layouts_of(task)
    first.require(run.dataset.train_subset, task.sharding_data, run.dataset.valid_splits, task.file_labels)
    for layout in others:
        layout.require("train", -1, ["valid"] if run.valid_splits else [], task.file_labels)

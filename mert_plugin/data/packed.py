"""Training on a packed corpus, from a folder or a URL. It gives the same batches as the unpacked corpus."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mert_plugin.config.paths import absolute, decode_path
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import node_cache_folder
from mert_plugin.core.parallel import READ_AHEAD
from mert_plugin.core.stores import StorageError
from mert_plugin.data.caches import BlockCache, CachedStore
from mert_plugin.data.corpus import EXAMPLE_LABELS, Corpus, Split
from mert_plugin.data.generations import PackedLabels
from mert_plugin.data.labels import Labels
from mert_plugin.data.layout import AnyLayout, PackedLayout, is_remote
from mert_plugin.data.packs import PackReader, RangeReader, SegmentRow, read_index
from mert_plugin.dsp.clips import ClipError

# The clips of a packed split, from its index.

_TABLE_CACHE_BYTES = 8 << 30  # a segment's row and seek points take about 220 bytes, so this holds 30 million


class Packs:
    """The readers of a corpus's packs. From a URL, their segment tables are always cached on the node."""

    def __init__(self, layout: PackedLayout, options: TaskOptions) -> None:
        self.generation, self._store = layout.generation, layout.store
        self._indexes: dict[str, np.ndarray] = {}
        self._audio: RangeReader = layout.store
        self._tables: RangeReader = layout.store
        if is_remote(layout):
            sizes = {pack.file: pack.size for pack in self.generation.packs}
            self._tables = CachedStore(
                layout.store, BlockCache(node_cache_folder(), _TABLE_CACHE_BYTES, "tables"), sizes
            )
            if options.cache_dir:
                cache = BlockCache(absolute(decode_path(options.cache_dir)), int(options.cache_gb * 1e9))
                self._audio = CachedStore(layout.store, cache, sizes)

    def index(self, split: str) -> np.ndarray:
        """The `TRACK` rows of a split. They are fetched once, since every shard and every loader worker needs them."""
        if split not in self._indexes:
            self._indexes[split] = read_index(self._store, self.generation.splits[split])
        return self._indexes[split]

    def __getitem__(self, position: int) -> PackReader:
        return PackReader(self._audio, self.generation.packs[position], self.generation.sample_rate, self._tables)


class PackedManifest:
    """It has the rows that the manifest of the unpacked corpus has, in the same order."""

    def __init__(self, layout: PackedLayout, packs: Packs, name: str) -> None:
        generation, whole = layout.generation, name
        self.path, self._data, self._packs = layout.data / name, layout.data, packs
        self._first, self._step = 0, 1
        if name not in layout.splits_found():
            raise UserError(f"{layout.data} has no split {name}.")
        if name not in generation.splits:
            whole, self._first, self._step = "train", int(name.split("_")[1]), generation.shards
        self._index = generation.splits[whole].index
        self.tracks = packs.index(whole)
        self._ends = np.cumsum(self.tracks["count"], dtype=np.int64)
        samples = np.repeat(self.tracks["samples"].astype(np.int32), self.tracks["count"])
        samples[self._ends - 1] = self.tracks["last_samples"]
        self.samples: np.ndarray = np.ascontiguousarray(samples[self._first :: self._step])

    def __len__(self) -> int:
        return len(self.samples)

    def content(self) -> str:
        return hashlib.sha256(self._index.encode()).hexdigest()

    def _track(self, row: int) -> tuple[int, int]:
        """The position of a row's track in the index, and of the row's segment in that track."""
        segment = self._first + int(row) * self._step
        track = int(self._ends.searchsorted(segment, side="right"))
        return track, segment - (int(self._ends[track - 1]) if track else 0)

    def _rows_of(self, track: int) -> range:
        first, end = int(self._ends[track - 1]) if track else 0, int(self._ends[track])
        return range(-((self._first - first) // self._step), -((self._first - end) // self._step))

    def track_rows(self, row: int) -> range:
        return self._rows_of(self._track(row)[0])

    def each_track(self) -> Iterator[tuple[int, range]]:
        """The digest of each track's samples, and its rows. In a shard, a track may have none."""
        return ((int(content), self._rows_of(track)) for track, content in enumerate(self.tracks["content"]))

    def segment(self, row: int) -> tuple[PackReader, SegmentRow]:
        track, number = self._track(row)
        pack, first, *_ = self.tracks[track].item()
        reader = self._packs[pack]
        return reader, reader.row(first + number)

    def name(self, row: int) -> str:
        """The clip as fairseq addresses it: `archive.zip:offset:length`."""
        reader, segment = self.segment(row)
        return f"{reader.pack.file}:{segment.offset}:{segment.length}"

    def audio(self, row: int) -> str:
        return os.path.join(str(self._data), self.name(row))

    def where(self, row: int) -> str:
        return f"{self._data}, clip {row + 1} of {self.path.name}"


_PROBED_SAMPLES = 1024


class LabelColumn:
    """One label set in a teacher's packed labels."""

    def __init__(self, name: str, teacher: PackedLabels, symbols: list[str]) -> None:
        self.name, self.teacher, self._column = name, teacher, teacher.sets.index(name)
        rows = {int(symbol): row for row, symbol in enumerate(symbols) if symbol.isdecimal() and len(symbol) < 8}
        self._row_of = np.full(max(rows, default=0) + 2, -1, np.int32)  # the last entry stands for all higher codes
        self._row_of[list(rows)] = list(rows.values())

    def embedding_rows(self, codes: np.ndarray) -> np.ndarray:
        """`codes` has all sets of the teacher, [sets, labels]. A code that the dictionary lacks gives -1."""
        return self._row_of.take(codes[self._column], mode="clip")


class PackedClips(Split):
    manifest: PackedManifest

    def __init__(
        self,
        manifest: PackedManifest,
        labels: list[Labels],
        columns: list[LabelColumn],
        options: TaskOptions,
        remote: bool,
    ) -> None:
        """The labels come from the files in `labels`, or else from the packs, by `columns`."""
        super().__init__(manifest, labels, options)
        self._columns, self.is_remote = columns, remote
        self._key = str(manifest.path), manifest.content()  # the same if this split is opened again
        self._teachers = {column.teacher.identity: column.teacher for column in columns}

    def _audio(self, row: int, start: int, samples: int) -> np.ndarray:
        reader, segment = self.manifest.segment(row)
        reader.read_into(audio := np.empty(samples, np.int16), segment, start)
        return audio

    def _codes(self, row: int, teacher: str, first: int, count: int) -> np.ndarray:
        reader, segment = self.manifest.segment(row)
        labels = self._teachers[teacher]
        return reader.read_codes(labels, segment, first, min(count, labels.count(segment.samples) - first))

    def _read(self, read: Callable[..., np.ndarray], *arguments: Any) -> tuple[Any, Callable[[], np.ndarray]]:
        """The key and the work of a read, for `READ_AHEAD`."""
        return (self._key, read.__name__, *arguments), functools.partial(read, *arguments)

    def _label_reads(self, row: int, first: int, count: int) -> Iterator[tuple[Any, Callable[[], np.ndarray]]]:
        return (self._read(self._codes, row, teacher, first, count) for teacher in self._teachers)

    def start_reading(self, row: int, start: int, samples: int, first_label: int, labels: int) -> None:
        if not self.is_remote:  # in a mixture with a remote corpus
            return
        for read in (self._read(self._audio, row, start, samples), *self._label_reads(row, first_label, labels)):
            READ_AHEAD.start(*read)

    def read_into(self, out: np.ndarray, row: int, start: int) -> None:
        if not self.is_remote:
            reader, segment = self.manifest.segment(row)
            reader.read_into(out, segment, start)
            return
        out[:] = READ_AHEAD.take(*self._read(self._audio, row, start, len(out)))
        if out.dtype != np.int16:
            out *= 2.0**-15

    def read_labels(self, row: int, first: int, count: int) -> np.ndarray | None:
        if not self._columns:
            return super().read_labels(row, first, count)
        codes = dict(zip(self._teachers, (READ_AHEAD.take(*read) for read in self._label_reads(row, first, count))))
        rows = np.array([column.embedding_rows(codes[column.teacher.identity]) for column in self._columns])
        if (rows < 0).any():
            name = self._columns[int(np.argmax((rows < 0).any(axis=1)))].name
            raise StorageError(
                f"{self.manifest.where(row)} has a {name} label that is not in the dictionary. The labels are damaged, "
                "or come from another teacher than the model's."
            )
        return rows

    def first_labels(self, row: int) -> list[list[int]]:
        rows = self.read_labels(row, 0, EXAMPLE_LABELS) if self._columns else None
        return super().first_labels(row) if rows is None else rows.tolist()

    def audio_problem(self, row: int) -> str | None:
        try:
            samples = int(self.manifest.samples[row])
            if (stored := self.manifest.segment(row)[1].samples) != samples:
                raise ClipError(f"it has {stored} samples, but the index says {samples}")
            self._audio(row, 0, min(samples, _PROBED_SAMPLES))
        except ClipError as error:
            return f"{self.manifest.where(row)}: {self.manifest.audio(row)}: {error}"
        return None


class PackedCorpus(Corpus):
    layout: PackedLayout

    @functools.cached_property
    def _packs(self) -> Packs:
        if (rate_hz := self.layout.generation.sample_rate) != self.options.sample_rate:
            raise UserError(
                f"{self.layout.data} holds audio at {rate_hz} Hz, but task.sample_rate is {self.options.sample_rate}."
            )
        return Packs(self.layout, self.options)

    def _at_start(self, path: Path) -> Path:
        return path

    def _found_identities(self) -> dict[str, str]:
        if self.layout.label_files:
            return super()._found_identities()
        return {name: identity for name, identity in self.layout.identities().items() if name in self.symbols}

    def _column(self, name: str) -> LabelColumn:
        self.layout.require("train", -1, [], [name])
        teacher = next(teacher for teacher in self.layout.generation.teachers.values() if name in teacher.sets)
        if abs((rate_hz := self.options.sample_rate / teacher.hop_samples) - self.options.label_rate) > 1e-3:
            raise UserError(
                f"The {name} labels of {self.layout.data} have a rate of {rate_hz:g} Hz, but task.label_rate is "
                f"{self.options.label_rate:g}. Set task.label_rate={rate_hz:g} (for `mert check`, --label-rate)."
            )
        return LabelColumn(name, teacher, self.symbols[name])

    def manifest(self, name: str) -> PackedManifest:
        return PackedManifest(self.layout, self._packs, name)

    def _read_whole(self, name: str) -> Split:
        layout, manifest = self.layout, self.manifest(name)
        labels = self._label_files(
            manifest, [layout.labels(name, label) for label in self.symbols if layout.label_files]
        )
        columns = [self._column(label) for label in self.symbols if not layout.label_files]
        split = PackedClips(manifest, labels, columns, self.options, is_remote(layout))
        split.check_lengths()
        return split


def open_corpus(layout: AnyLayout, options: TaskOptions) -> Corpus:
    """Nothing is read until a split or a label set is asked for."""
    return (PackedCorpus if isinstance(layout, PackedLayout) else Corpus)(layout, options)

"""A packed corpus, in a folder or at a URL. It gives the same batches as the unpacked corpus."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mert_plugin.config.paths import absolute, decode_path
from mert_plugin.config.run import shard_names
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, file_digest, node_cache_folder, whole_file
from mert_plugin.core.parallel import READ_AHEAD
from mert_plugin.core.stores import StorageError, Store, store_at
from mert_plugin.core.urls import Location
from mert_plugin.data.caches import BlockCache, CachedStore
from mert_plugin.data.corpus import ClipIndex, Corpus, CorpusSize, Split
from mert_plugin.data.generations import Generation, PackedLabels, generation_numbers, read_generation, read_stored_file
from mert_plugin.data.labels import Labels, LabelStore
from mert_plugin.data.layout import labels_override, natural_order, read_dictionary
from mert_plugin.data.packs import PackReader, RangeReader, SegmentRow, read_index
from mert_plugin.dsp.clips import ClipError

_TABLE_CACHE_BYTES = 8 << 30  # a segment's row and seek points take about 220 bytes, so this holds 30 million


class PackedCorpus(Corpus):
    """It stays with the generation that was the newest when it was first read."""

    is_managed = True

    @classmethod
    def holds(cls, data: Location) -> bool:
        """A corpus at a URL is always packed."""
        with suppress(OSError):
            return not isinstance(data, Path) or bool(generation_numbers(store_at(data)))
        return False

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

    @functools.cached_property
    def labels(self) -> LabelStore:
        """The files of `task.label_dir` take the place of the packed labels."""
        if self._label_dir is None or self._label_dir.resolve() == self.data.resolve():
            return _LabelsInPacks(self)
        return super().labels

    def splits_found(self) -> list[str]:
        shards = shard_names("train", self.generation.shards) if self.generation.shards else []
        return sorted({*self.generation.splits, *shards}, key=natural_order)

    def manifest(self, name: str) -> "PackedManifest":
        packs = self._packs
        if name not in self.splits_found():
            raise UserError(f"{self.data} has no split {name}.")
        return PackedManifest(self.data / name, packs)

    @functools.cached_property
    def _packs(self) -> "_Packs":
        generation, store, options = self.generation, self.store, self.options
        if generation.sample_rate != options.sample_rate:
            raise UserError(
                f"{self.data} holds audio at {generation.sample_rate} Hz, but task.sample_rate is "
                f"{options.sample_rate}."
            )
        packs = _Packs(generation, store)
        if self.is_remote:
            sizes = {pack.file: pack.size for pack in generation.packs}
            packs.tables = CachedStore(store, BlockCache(node_cache_folder(), _TABLE_CACHE_BYTES, "tables"), sizes)
            if options.cache_dir:
                cache = BlockCache(absolute(decode_path(options.cache_dir)), int(options.cache_gb * 1e9))
                packs.audio = CachedStore(store, cache, sizes)
        return packs

    def read_into(self, out: np.ndarray, manifest: "PackedManifest", row: int, start: int) -> None:
        if not self.is_remote:
            reader, segment = manifest.segment(row)
            reader.read_into(out, segment, start)
            return
        out[:] = READ_AHEAD.take(*_job(_read_audio, manifest, row, start, len(out)))
        if out.dtype != np.int16:
            out *= 2.0**-15

    def start_reading(self, manifest: "PackedManifest", row: int, start: int, samples: int) -> None:
        READ_AHEAD.start(*_job(_read_audio, manifest, row, start, samples))

    def check_clip(self, manifest: "PackedManifest", row: int) -> None:
        if (stored := manifest.segment(row)[1].samples) != manifest.samples[row]:
            raise ClipError(f"it has {stored} samples, but the index says {manifest.samples[row]}")
        super().check_clip(manifest, row)

    def size(self, splits: Sequence[str]) -> CorpusSize:
        """Shards are only ever asked for all together."""
        self._require_splits(splits[0], -1, [])
        packs, stored = self.generation.packs, self.generation.splits
        split = stored.get(splits[0]) or stored["train"]
        if not (samples := sum(each.samples for each in stored.values())):
            return CorpusSize(0, 0)
        segment_bytes = sum(pack.size for pack in packs) / sum(pack.segments for pack in packs)
        clips = sum(each.clips for each in stored.values())  # the packs may also hold removed ones
        return CorpusSize(split.clips, split.samples, segment_bytes * clips / samples)

    def identity(self) -> object:
        """An index is named after its content."""
        labels = {name: teacher.identity for name, teacher in self.generation.teachers.items()}
        return {name: split.index for name, split in self.generation.splits.items()}, labels

    def version(self) -> object:
        return self.generation.id


class _Packs:
    """The readers of a generation's packs. A cache may stand in for the store, for the audio or the segment tables."""

    def __init__(self, generation: Generation, store: Store) -> None:
        self.generation = generation
        self.audio: RangeReader = store
        self.tables: RangeReader = store
        # The `TRACK` rows of a split. They are fetched once, since every shard and every loader worker needs them.
        self.index = functools.cache(lambda split: read_index(store, generation.splits[split]))

    def __getitem__(self, position: int) -> PackReader:
        return PackReader(self.audio, self.generation.packs[position], self.generation.sample_rate, self.tables)


class PackedManifest(ClipIndex):
    """It has the rows that the manifest of the unpacked corpus has, in the same order."""

    def __init__(self, path: Location, packs: _Packs) -> None:
        generation, whole, self._packs = packs.generation, path.name, packs
        self._first, self._step = 0, 1
        if whole not in generation.splits:
            whole, self._first, self._step = "train", int(path.name.split("_")[1]), generation.shards
        self._index, self._tracks = generation.splits[whole].index, packs.index(whole)
        self._ends = np.cumsum(self._tracks["count"], dtype=np.int64)
        samples = np.repeat(self._tracks["samples"].astype(np.int32), self._tracks["count"])
        samples[self._ends - 1] = self._tracks["last_samples"]
        super().__init__(path, np.ascontiguousarray(samples[self._first :: self._step]))
        self.key = str(path), self._index  # the same if this split is opened again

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

    def tracks(self) -> Iterator[tuple[str, range]]:
        """The key is the digest of the track's samples. In a shard, a track may have no rows."""
        return ((f"{int(each):016x}", self._rows_of(track)) for track, each in enumerate(self._tracks["content"]))

    def track_digests(self, key: str, rows: range) -> tuple[str, ...]:
        return (key,) if int(key, 16) else ()

    def segment(self, row: int) -> tuple[PackReader, SegmentRow]:
        track, number = self._track(row)
        pack, first, *_ = self._tracks[track].item()
        reader = self._packs[pack]
        return reader, reader.row(first + number)

    def name(self, row: int) -> str:
        """The clip as fairseq addresses it: `archive.zip:offset:length`."""
        reader, segment = self.segment(row)
        return f"{reader.pack.file}:{segment.offset}:{segment.length}"

    def audio(self, row: int) -> str:
        return os.path.join(str(self.path.parent), self.name(row))


def _read_audio(manifest: PackedManifest, row: int, start: int, samples: int) -> np.ndarray:
    reader, segment = manifest.segment(row)
    reader.read_into(audio := np.empty(samples, np.int16), segment, start)
    return audio


def _job(read: Callable[..., np.ndarray], manifest: Any, *arguments: Any) -> tuple[Any, Callable[[], np.ndarray]]:
    """The key and the work of a read, for `READ_AHEAD`."""
    return (manifest.key, read.__name__, *arguments), functools.partial(read, manifest, *arguments)


class _LabelColumn:
    """One label set in a teacher's packed labels."""

    def __init__(self, name: str, teacher: PackedLabels, symbols: list[str]) -> None:
        self.name, self.teacher, self._column = name, teacher, teacher.sets.index(name)
        rows = {int(symbol): row for row, symbol in enumerate(symbols) if symbol.isdecimal() and len(symbol) < 8}
        self._row_of = np.full(max(rows, default=0) + 2, -1, np.int32)  # the last entry stands for all higher codes
        self._row_of[list(rows)] = list(rows.values())

    def embedding_rows(self, codes: np.ndarray) -> np.ndarray:
        """`codes` has all sets of the teacher, [sets, labels]. A code that the dictionary lacks gives -1."""
        return self._row_of.take(codes[self._column], mode="clip")


class _LabelsInPacks(LabelStore):
    def __init__(self, corpus: PackedCorpus) -> None:
        self.location, self._corpus = corpus.data, corpus
        self._columns: list[_LabelColumn] = []
        self._teachers: dict[str, PackedLabels] = {}  # of the columns, by identity

    @functools.cached_property
    def _teacher_of(self) -> dict[str, PackedLabels]:
        return {label: teacher for teacher in self._corpus.generation.teachers.values() for label in teacher.sets}

    def _local_copy(self, names: list[str]) -> Path:
        """A folder on this node with these small files of the generation, under their usual names."""
        files = self._corpus.generation.files
        folder = node_cache_folder() / "corpora" / digest([(name, files.get(name)) for name in names])
        try:
            for name in (name for name in names if name in files):
                if not (folder / name).is_file() or file_digest(folder / name) != Path(files[name]).stem:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with whole_file(folder / name, sync=False) as file:
                        file.write(read_stored_file(self._corpus.store, files[name]))
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Set TMPDIR to another folder.") from None
        return folder

    @functools.cached_property
    def folder(self) -> Path:
        return self._local_copy(sorted(name for name in self._corpus.generation.files if "/" in name))

    def found(self, split: str) -> list[str]:
        return sorted(self._teacher_of, key=natural_order)

    def require(self, splits: list[str], labels: list[str]) -> None:
        for label in (label for label in labels if label not in self._teacher_of):
            fix = f"Make some with `mert prepare {self.location} --teacher melrvq`, or set 'task.labels=[rq_0]'."
            if known := self.found("train"):
                fix = f"Labels found: {', '.join(known)}. Train on them with '{labels_override(known)}'."
            raise UserError(f"{self.location} has no labels {label}. {fix}")

    def dictionary(self, label: str, split: str = "train") -> list[str]:
        name = f"dict.{label}.txt"
        return read_dictionary(self._local_copy([name]) / name, Path(f"{split}.{label}"))

    def identities(self, labels: Iterable[str]) -> dict[str, str]:
        return {label: self._teacher_of[label].identity for label in labels if label in self._teacher_of}

    def open(self, split: str, manifest: ClipIndex, symbols: Mapping[str, list[str]]) -> list[Labels]:
        self.require([split], list(symbols))
        options = self._corpus.options
        for label in symbols:
            if abs((rate_hz := options.sample_rate / self._teacher_of[label].hop_samples) - options.label_rate) > 1e-3:
                raise UserError(
                    f"The {label} labels of {self.location} have a rate of {rate_hz:g} Hz, but task.label_rate is "
                    f"{options.label_rate:g}. Set task.label_rate={rate_hz:g} (for `mert check`, --label-rate)."
                )
        self._columns = [_LabelColumn(label, self._teacher_of[label], rows) for label, rows in symbols.items()]
        self._teachers = {column.teacher.identity: column.teacher for column in self._columns}
        return []

    def _read_codes(self, manifest: PackedManifest, row: int, teacher: str, first: int, count: int) -> np.ndarray:
        reader, segment = manifest.segment(row)
        labels = self._teachers[teacher]
        return reader.read_codes(labels, segment, first, min(count, labels.count(segment.samples) - first))

    def start_reading(self, split: Split, row: int, first: int, count: int) -> None:
        for teacher in self._teachers:
            READ_AHEAD.start(*_job(self._read_codes, split.manifest, row, teacher, first, count))

    def read(self, split: Split, row: int, first: int, count: int) -> np.ndarray:
        codes = {
            teacher: READ_AHEAD.take(*_job(self._read_codes, split.manifest, row, teacher, first, count))
            for teacher in self._teachers
        }
        rows = np.array([column.embedding_rows(codes[column.teacher.identity]) for column in self._columns])
        if (rows < 0).any():
            name = self._columns[int(np.argmax((rows < 0).any(axis=1)))].name
            raise StorageError(
                f"{split.manifest.where(row)} has a {name} label that is not in the dictionary. The labels are "
                "damaged, or come from another teacher than the model's."
            )
        return rows

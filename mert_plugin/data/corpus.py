"""A corpus and its splits, however they are stored.

A kind of storage is one subclass of `Corpus`: see `unpacked.py` and `packed.py`. No other code knows which it reads.
Opening a split checks it, so training and `mert check` refuse the same things.
"""

import copy
import dataclasses
import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mert_plugin.config.paths import absolute, decode_path, encode_path
from mert_plugin.config.run import RunConfig, shard_names
from mert_plugin.config.task import LabelSet, TaskOptions
from mert_plugin.core.errors import UserError, listed
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.stores import StorageError
from mert_plugin.core.urls import Location, Url
from mert_plugin.data.labels import LabelFiles, Labels, LabelStore
from mert_plugin.data.layout import shard_counts
from mert_plugin.dsp.clips import ClipError

T = TypeVar("T")

TOLERANCE_SECONDS = 0.1  # between the length of a clip and that of its labels, as in fairseq
REMOTE_THREADS = 32
_OPEN_SPLITS = 4
_CHUNK_ROWS = 1 << 20
_PROBED_SAMPLES, _DECODED_SAMPLES = 1024, 1 << 22
_EXAMPLE_CLIPS, _EXAMPLE_LABELS = 8, 64


class ClipIndex:
    """The clips of a split, by row. A backend that knows their names or their tracks derives from this."""

    def __init__(self, path: Location, samples: np.ndarray) -> None:
        self.path, self.samples = path, samples  # the length of each clip

    def __len__(self) -> int:
        return len(self.samples)

    def content(self) -> str:
        """A digest that does not depend on where the corpus lies."""
        return hashlib.sha256(self.samples.tobytes()).hexdigest()

    def name(self, row: int) -> str:
        return str(row)

    def audio(self, row: int) -> str:
        """The address of a clip's audio."""
        return str(self.path / self.name(row))

    def where(self, row: int) -> str:
        """The place that lists a clip, for messages."""
        return f"{self.path.parent}, clip {row + 1} of {self.path.name}"

    def track_rows(self, row: int) -> range:
        """The consecutive rows that are segments of the same track as `row`, or `row` alone if that is unknown."""
        return range(row, row + 1)

    def tracks(self) -> Iterator[tuple[str, range]]:
        """The rows of each track, with a key that identifies it in its corpus."""
        return ((self.audio(row), range(row, row + 1)) for row in range(len(self)))

    def track_digests(self, key: str, rows: range) -> tuple[str, ...]:
        """Any of these identifies one of `tracks` in another corpus."""
        return (key,)


class CorpusSize(NamedTuple):
    """What a plan needs to know of some splits. It may be an estimate."""

    clips: float
    samples: float
    bytes_per_sample: float | None = None
    files: Sequence[tuple[Path, int]] = ()  # a few clips that are local files, with their samples, to time the disk


class Corpus(ABC):
    """The splits and label sets at one location. Nothing is read until it is asked for.

    They then stay as they were when first read, whatever `mert prepare` does.
    """

    is_managed = False  # by `mert prepare`, which keeps a catalog there and must be told of readers

    def __init__(self, options: TaskOptions) -> None:
        self.data, self.options = options.corpora[0], options
        self.is_remote = isinstance(self.data, Url)  # if so, reads are slow, and gain from `start_reading`
        self._label_dir = absolute(decode_path(options.label_dir)) if options.label_dir else None
        self._open: dict[str, Split] = {}
        self._trained_on: Mapping[str, LabelSet] = {}

    # What every backend implements.

    @classmethod
    @abstractmethod
    def holds(cls, data: Location) -> bool:
        """Whether the corpus at `data` is of this kind. It must contact no server: a checkpoint may name any URL."""

    @abstractmethod
    def splits_found(self) -> list[str]: ...

    @abstractmethod
    def manifest(self, name: str) -> ClipIndex:
        """The clips of a split, unchecked and without their labels."""

    @abstractmethod
    def read_into(self, out: np.ndarray, manifest: Any, row: int, start: int) -> None:
        """Fill `out`, which is int16 or float32, with the samples of a clip of `manifest` from `start` on.

        Raises `ClipError` for a bad clip, and `NeedsFloats` for one that int16 cannot hold.
        """

    # What a backend may do better.

    @functools.cached_property
    def labels(self) -> LabelStore:
        """The label files in `task.label_dir`, or else beside the audio."""
        return LabelFiles(self._label_dir or Path(str(self.data)), self.options.numpy_memmap_label)

    def start_reading(self, manifest: Any, row: int, start: int, samples: int) -> None:  # noqa: B027
        """Begin to fetch a crop from a remote corpus, since `read_into` will be asked for it soon."""

    def check_clip(self, manifest: Any, row: int) -> None:
        """Raise `ClipError` if a quick look shows that a clip cannot be used."""
        self.read_into(np.empty(min(manifest.samples[row], _PROBED_SAMPLES), np.float32), manifest, row, 0)

    def size(self, splits: Sequence[str]) -> CorpusSize:
        """The size of these splits together. A dry run asks for it, so it must be quick and write nothing."""
        lengths = [self.manifest(split).samples for split in splits]
        return CorpusSize(sum(map(len, lengths)), sum(int(each.sum()) for each in lengths))

    def identity(self) -> object:
        """A value that is equal for copies of the corpus, and false if there is none."""
        return {name: self.manifest(name).content() for name in self.splits_found()}

    def version(self) -> object:
        """A JSON value that changes when the corpus does. Every start of a mixture asks for it."""
        return [str(self.data), self.identity()]

    def track_key(self, track: Any) -> str:
        """The key that `ClipIndex.tracks` gives to a track of a managed corpus's catalog."""
        return str(track.content)

    def _require_splits(self, train: str, shards: int, valid_splits: list[str]) -> None:
        found = self.splits_found()
        for split in (split for split in [*shard_names(train, shards), *valid_splits] if split not in found):
            fix = f"It has {listed(found)}."
            if split in valid_splits:
                fix += " To go on without validation, set dataset.disable_validation=true."
            elif shards > 0:
                fix += f" Set task.sharding_data={min(shard_counts(found, 'train'), default=-1)}."
            raise UserError(f"{self.data} has no split {split}. {fix}")

    def _read_split(self, name: str) -> "Split":
        manifest = self.manifest(name)
        split = Split(self, manifest, self.labels.open(name, manifest, self.symbols))
        split.check_lengths()
        return split

    # What all corpora do alike.

    def require(self, train: str, shards: int, valid_splits: list[str], labels: list[str]) -> None:
        """Refuse a corpus that lacks a split or a label set, and say what it has instead."""
        self._require_splits(train, shards, valid_splits)
        self.labels.require([*shard_names(train, shards), *valid_splits], labels)

    def split(self, name: str) -> "Split":
        if name not in self._open:
            self._open = {**dict(list(self._open.items())[1 - _OPEN_SPLITS :]), name: self._read_split(name)}
        return self._open[name]

    def check(self, name: str, clips: int) -> None:
        """Check a split's manifest and labels, and open so many `clips` to catch a wrong folder or sample rate."""
        split = self.split(name)
        tried = split.spread_rows(clips)
        split.check_audio(tried, most_failures=len(tried) / 2)

    def contents(self, name: str) -> dict[str, str]:
        """A digest of a split's manifest and of each label file, by its suffix. Ranks compare these."""
        split = self.split(name)
        return {"tsv": split.manifest.content()} | {n: each.content for n, each in zip(self.symbols, split.labels)}

    def read_as(self, label_sets: Mapping[str, LabelSet]) -> None:
        """Read labels as the embedding rows of a stored model, and refuse those of another teacher than its own."""
        self._trained_on = label_sets

    def forget_labels(self) -> None:
        """Drop the labels that were read, so that `read_as` applies to them too."""
        self._open = {}
        for name in ("symbols", "_identities", "label_sets"):
            vars(self).pop(name, None)

    @functools.cached_property
    def symbols(self) -> dict[str, list[str]]:
        """For each stored label set, the symbol of each embedding row."""
        if self._trained_on:
            return {name: list(label_set.symbols) for name, label_set in self._trained_on.items()}
        example = next((name for name in self.splits_found() if name.startswith("train")), "train")
        return {name: self.labels.dictionary(name, example) for name in self.options.file_labels}

    @functools.cached_property
    def _identities(self) -> dict[str, str]:
        found = self.labels.identities(self.symbols)
        for name, label_set in self._trained_on.items():
            if label_set.identity and found.get(name, label_set.identity) != label_set.identity:
                raise UserError(
                    f"The {name} labels of {self.data} come from another teacher than the model's. Use its corpus."
                )
        return found

    @functools.cached_property
    def label_sets(self) -> dict[str, LabelSet]:
        """The stored label sets. Where the teacher is unknown, a few example labels stand in for its identity."""
        examples: dict[str, dict[str, str]] = {name: {} for name in self.symbols}
        names = self.splits_found() if self.symbols else []
        for name in [name for name in names if name == "valid"] + [name for name in names if name[:5] == "train"][:1]:
            try:
                split = self.split(name)
            except StorageError:
                raise
            except UserError:  # a split that the run needs is refused when it is opened
                continue
            for audio, row in split.examples().items():
                for (label, symbols), rows in zip(self.symbols.items(), split.first_labels(row)):
                    words = map(str, rows) if self.labels.is_numpy else (symbols[row] for row in rows)
                    examples[label][audio + ".npy" * self.labels.is_numpy] = " ".join(words)
            break
        return {
            name: LabelSet(name, self.options.label_rate, tuple(rows), None, self._identities.get(name), examples[name])
            for name, rows in self.symbols.items()
        }


def open_corpus(options: TaskOptions) -> Corpus:
    """The corpus at `task.data`, with the labels of `task.label_dir`."""
    from mert_plugin.data.packed import PackedCorpus  # they derive from the class above
    from mert_plugin.data.unpacked import UnpackedCorpus

    built_in: tuple[Any, ...] = (PackedCorpus, UnpackedCorpus)  # these take any URL and any folder, so they come last
    kinds = [*(kind for kind in Corpus.__subclasses__() if kind not in built_in), *built_in]
    return next(kind(options) for kind in kinds if kind.holds(options.corpora[0]))


def open_corpora(options: TaskOptions) -> list[Corpus]:
    """All corpora of a run. `task.label_dir` belongs to the first."""
    others = (dataclasses.replace(options, data=encode_path(data), label_dir=None) for data in options.corpora[1:])
    return [open_corpus(each) for each in (options, *others)]


def require_corpus(run: RunConfig) -> None:
    task = run.task
    first, *others = open_corpora(task)
    first.require(run.dataset.train_subset, task.sharding_data, run.dataset.valid_splits, task.file_labels)
    for corpus in others:
        corpus.require("train", -1, ["valid"] if run.valid_splits else [], task.file_labels)


def in_chunks(length: int) -> Iterator[slice]:
    """Parts of a long array, so that working on it needs little memory beside the result."""
    return (slice(first, first + _CHUNK_ROWS) for first in range(0, length, _CHUNK_ROWS))


class Split:
    """The clips of one manifest, with their labels."""

    def __init__(self, corpus: Corpus, manifest: ClipIndex, labels: list[Labels]) -> None:
        """`labels` has the label files. It is empty if the backend stores the labels in another way."""
        self.corpus, self.manifest, self.labels = corpus, manifest, labels
        self.options = options = corpus.options
        self.is_remote = corpus.is_remote
        self.samples_per_label = Fraction(1)
        if labels or (options.label_rate > 0 and options.file_labels):
            self.samples_per_label = options.sample_rate / Fraction(options.label_rate).limit_denominator(1000)

    def label_count(self, samples: int) -> int:
        return int(samples / self.samples_per_label)

    @property
    def hours(self) -> float:
        """The length of the clips that are kept."""
        total = sum(int(self.manifest.samples[self.rows[part]].sum()) for part in in_chunks(len(self.rows)))
        return total / self.options.sample_rate / 3600

    def usable_samples(self, rows: np.ndarray | slice) -> np.ndarray:
        """The length of each clip, less any end that its labels do not reach."""
        samples, step = self.manifest.samples[rows], self.samples_per_label
        for labels in self.labels:
            samples = np.minimum(samples, ((labels.counts[rows] + 1) * step.numerator - 1) // step.denominator)
        return samples

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The manifest rows that are neither too short nor too long."""
        samples = self.manifest.samples
        keep = samples >= max(1, self.options.min_sample_size or 0)
        keep &= samples <= (self.options.max_keep_size or np.inf)
        return np.arange(len(keep), dtype=np.int32)[keep]

    def without(self, rows: np.ndarray) -> "Split":
        """This split, but with these manifest rows never drawn."""
        keep, rest = np.ones(len(self.manifest), bool), copy.copy(self)
        keep[rows] = False
        rest.rows = self.rows[keep[self.rows]]
        return rest

    def start_reading(self, row: int, start: int, samples: int, first_label: int, labels: int) -> None:
        """Begin to fetch a crop and its labels, which will be asked for soon. Local files need no such notice."""
        if self.is_remote:
            self.corpus.start_reading(self.manifest, row, start, samples)
            self.corpus.labels.start_reading(self, row, first_label, labels)

    def read_into(self, out: np.ndarray, row: int, start: int) -> None:
        self.corpus.read_into(out, self.manifest, row, start)

    def read_crop(self, row: int, start: int, samples: int) -> np.ndarray:
        """Mono float32 [samples]."""
        self.read_into(audio := np.empty(samples, np.float32), row, start)
        return audio

    def read_labels(self, row: int, first: int, count: int) -> np.ndarray | None:
        """Embedding rows, [label sets, count]. None if no label set is stored."""
        return self.corpus.labels.read(self, row, first, count) if self.corpus.symbols else None

    def drawn_rows(self, rng: np.random.Generator) -> np.ndarray:
        """The rows that one epoch trains on."""
        return self.rows

    def locate(self, row: int) -> tuple["Split", int]:
        """The split of a single corpus that holds `row`, and the row there."""
        return self, row

    def first_row(self, part: "Split") -> int:
        return 0

    def track_rows(self, row: int) -> range:
        return self.manifest.track_rows(int(row))

    def check_lengths(self) -> None:
        options, rows = self.options, self.rows
        if not len(self.manifest):
            fix = "Add music, and run `mert prepare` again."
            if not self.manifest.path.name.startswith("train"):
                fix = "Move some clips there; or, to go on without validation, set dataset.disable_validation=true."
            raise UserError(f"{self.manifest.path} lists no clips. {fix}")
        if not len(rows):
            samples = self.manifest.samples
            raise UserError(
                f"No clip of {self.manifest.path} is left: they have {samples.min()} to {samples.max()} samples, but "
                f"task.min_sample_size={options.min_sample_size} and task.max_keep_size={options.max_keep_size}."
            )
        for labels in self.labels:
            seconds, counts = self.manifest.samples[rows] / options.sample_rate, labels.counts[rows]
            tolerance = max(TOLERANCE_SECONDS, 1 / options.label_rate)
            wrong = np.flatnonzero(np.abs(counts / options.label_rate - seconds) > tolerance)
            if not len(wrong):
                continue
            rate, first = float(np.median(counts / seconds)), wrong[0]
            example = (
                f"{labels.where(rows[first])} has {counts[first]} labels for the {seconds[first]:.2f} s of "
                f"{self.manifest.where(rows[first])}"
            )
            if rate and np.mean(np.abs(counts / rate - seconds) <= 2 * tolerance) > 0.9 and 2 * len(wrong) > len(rows):
                self.check_audio(rows[first : first + 1], most_failures=0)  # another sample rate looks the same
                raise UserError(
                    f"{example}. The file's measured rate is {rate:.1f} Hz, but task.label_rate is "
                    f"{options.label_rate:g}. Set task.label_rate={round(rate)} (for `mert check`, --label-rate)."
                )
            raise UserError(
                f"{example}; {len(wrong)} of {len(rows)} clips do not fit {options.label_rate:g} Hz. "
                "Make the labels again from this manifest, in its order."
            )

    def _problem(self, row: int, error: ClipError) -> str:
        return f"{self.manifest.where(row)}: {self.manifest.audio(row)}: {error}"

    def audio_problem(self, row: int) -> str | None:
        """A message if a quick look shows that a clip cannot be used."""
        try:
            self.corpus.check_clip(self.manifest, row)
        except ClipError as error:
            return self._problem(row, error)
        return None

    def clip_problem(self, row: int, decode: bool) -> str | None:
        """As `audio_problem`, but this also reads the clip's labels and its end; or, with `decode`, all of it."""
        if found := self.audio_problem(row):
            return found
        samples = int(self.manifest.samples[row])
        try:
            for start in range(0, samples, _DECODED_SAMPLES) if decode else [max(0, samples - _PROBED_SAMPLES)]:
                self.read_crop(row, start, min(_DECODED_SAMPLES, samples - start))
            self.read_labels(row, 0, self.label_count(int(self.usable_samples(slice(row, row + 1))[0])))
        except ClipError as error:
            return self._problem(row, error)
        return None

    def _for_each(self, read: Callable[[int], T], rows: Iterable[int]) -> list[T]:
        return list(in_threads(read, rows, REMOTE_THREADS) if self.is_remote else map(read, rows))

    def check_audio(self, rows: np.ndarray, most_failures: float) -> None:
        problems = [problem for problem in self._for_each(self.audio_problem, rows) if problem]
        if len(problems) > most_failures:
            raise UserError(
                f"{problems[0]}. {len(problems)} of {len(rows)} clips tried cannot be used. Check the audio folder on "
                "the manifest's first line; `mert prepare` resamples audio, and `mert check` lists every bad clip."
            )

    def examples(self) -> dict[str, int]:
        """The rows of a few clips, by a digest of their audio."""
        rows = {}
        for row in self.spread_rows(_EXAMPLE_CLIPS).tolist():
            with suppress(ClipError):
                samples, rate_hz = int(self.manifest.samples[row]), self.options.sample_rate
                audio = self.read_crop(row, 0, min(samples, rate_hz))
                if audio.any():
                    rows[hashlib.sha256(audio.tobytes()).hexdigest()[:16]] = row
        return rows

    def sampled_digests(self, most: int) -> list[str | None]:
        """A digest of the middle second of up to `most` evenly spaced clips. None for a clip that cannot be read."""

        def digest(row: int) -> str | None:
            samples = int(self.manifest.samples[row])
            length = min(samples, self.options.sample_rate)
            with suppress(ClipError):
                return hashlib.sha256(self.read_crop(row, (samples - length) // 2, length).tobytes()).hexdigest()[:8]
            return None

        return self._for_each(digest, self.spread_rows(most).tolist())

    def spread_rows(self, most: int) -> np.ndarray:
        """Up to `most` of the rows that are kept, evenly spaced."""
        return self.rows[np.unique(np.linspace(0, len(self.rows) - 1, most).astype(int))]

    def first_labels(self, row: int) -> list[list[int]]:
        """The first few embedding rows of a clip, in each label set."""
        if not self.labels:
            return self.corpus.labels.read(self, row, 0, _EXAMPLE_LABELS).tolist()
        return [each.read(row, 0, min(_EXAMPLE_LABELS, each.counts[row])).astype(int).tolist() for each in self.labels]

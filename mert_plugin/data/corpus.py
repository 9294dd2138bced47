"""A corpus and its splits. Opening a split checks it, so training and `mert check` refuse the same things."""

import copy
import functools
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import numpy as np

from mert_plugin.config.task import LabelSet, TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.parallel import in_threads
from mert_plugin.core.stores import StorageError
from mert_plugin.data.generations import Snapshot
from mert_plugin.data.labels import Labels, numpy_labels, text_labels
from mert_plugin.data.layout import AnyLayout, Layout, read_dictionary
from mert_plugin.data.provenance import LABELS_RECORD, TeacherCheck, identities
from mert_plugin.data.unpacked import AnyManifest, Manifest
from mert_plugin.dsp.clips import ClipError, check_level, open_clip, read_into

TOLERANCE_SECONDS = 0.1  # between the length of a clip and that of its labels, as in fairseq
_OPEN_SPLITS = 4
REMOTE_THREADS = 32
_CHUNK_ROWS = 1 << 20
_EXAMPLE_CLIPS, EXAMPLE_LABELS = 8, 64


def in_chunks(length: int) -> Iterator[slice]:
    """Parts of a long array, so that working on it needs little memory beside the result."""
    return (slice(first, first + _CHUNK_ROWS) for first in range(0, length, _CHUNK_ROWS))


class Split:
    """The clips of one manifest, with their labels."""

    is_remote = False  # if so, reads are slow, and gain from `start_reading`

    def __init__(self, manifest: AnyManifest, labels: list[Labels], options: TaskOptions) -> None:
        self.manifest, self.labels, self.options = manifest, labels, options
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

    def read_into(self, out: np.ndarray, row: int, start: int) -> None:
        """Fill `out`, which is int16 or float32, with a clip's samples. Raises `ClipError` for a bad clip."""
        read_into(out, self.manifest.audio(row), start, self.options.sample_rate)

    def read_crop(self, row: int, start: int, samples: int) -> np.ndarray:
        """Mono float32 [samples]."""
        self.read_into(audio := np.empty(samples, np.float32), row, start)
        return audio

    def read_labels(self, row: int, first: int, count: int) -> np.ndarray | None:
        """Embedding rows, [label sets, count]. None if no label set comes from files."""
        return np.array([labels.read(row, first, count) for labels in self.labels], np.int32) if self.labels else None

    def drawn_rows(self, rng: np.random.Generator) -> np.ndarray:
        """The rows that one epoch trains on."""
        return self.rows

    def locate(self, row: int) -> tuple["Split", int]:
        """The split of a single corpus that holds `row`, and the row there."""
        return self, row

    def first_row(self, part: "Split") -> int:
        return 0

    def track_rows(self, row: int) -> range:
        """The consecutive rows that are segments of the same track as `row`, or `row` alone if that is unknown."""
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

    def audio_problem(self, row: int) -> str | None:
        """A message if the header of a clip shows that it cannot be used."""
        try:
            with open_clip(self.manifest.audio(row), self.options.sample_rate) as clip:
                listed = self.manifest.samples[row]
                if not 0 <= clip.frames - listed <= TOLERANCE_SECONDS * clip.samplerate:
                    raise ClipError(f"it has {clip.frames} samples, but the manifest says {listed}")
                if clip.subtype in ("FLOAT", "DOUBLE"):
                    clip.seek(max(0, clip.frames - clip.samplerate) // 2)
                    check_level(clip.read(clip.samplerate, dtype="float32"))
        except ClipError as error:
            return f"{self.manifest.where(row)}: {self.manifest.audio(row)}: {error}"
        return None

    def check_audio(self, rows: np.ndarray, most_failures: float) -> None:
        found = (
            in_threads(self.audio_problem, rows, REMOTE_THREADS) if self.is_remote else map(self.audio_problem, rows)
        )
        problems = [problem for problem in found if problem]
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

        rows = self.spread_rows(most).tolist()
        return list(in_threads(digest, rows, REMOTE_THREADS) if self.is_remote else map(digest, rows))

    def spread_rows(self, most: int) -> np.ndarray:
        """Up to `most` of the rows that are kept, evenly spaced."""
        return self.rows[np.unique(np.linspace(0, len(self.rows) - 1, most).astype(int))]

    def first_labels(self, row: int) -> list[list[int]]:
        """The first few embedding rows of a clip, in each label set."""
        return [each.read(row, 0, min(EXAMPLE_LABELS, each.counts[row])).astype(int).tolist() for each in self.labels]


class Corpus:
    """The splits and label sets of a corpus. They stay as they were when first read, whatever `mert prepare` does."""

    def __init__(self, layout: AnyLayout, options: TaskOptions) -> None:
        self.layout, self.options = layout, options
        self._open: dict[str, Split] = {}
        self._trained_on: Mapping[str, LabelSet] = {}

    def read_as(self, label_sets: Mapping[str, LabelSet]) -> None:
        """Read labels as the embedding rows of a stored model, and refuse those of another teacher than its own."""
        self._trained_on = label_sets

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self._folder.data)

    @property
    def _folder(self) -> Layout:
        assert isinstance(self.layout, Layout), "Use `open_corpus`, which also opens packed corpora."
        return self.layout

    def _at_start(self, path: Path) -> Path:
        """Where the content lies that `path` had when the corpus was first read."""
        return self._snapshot(path)

    @functools.cached_property
    def symbols(self) -> dict[str, list[str]]:
        """For each label set from files, the symbol of each embedding row."""
        if self._trained_on:
            return {name: list(label_set.symbols) for name, label_set in self._trained_on.items()}
        layout = self.layout
        example = next((name for name in layout.splits_found() if name.startswith("train")), "train")
        return {
            name: read_dictionary(self._at_start(layout.dictionary(name)), layout.labels(example, name))
            for name in self.options.file_labels
        }

    def _found_identities(self) -> dict[str, str]:
        folder = self.layout.label_dir
        return identities(folder, self.symbols, self._at_start(folder / LABELS_RECORD))

    @functools.cached_property
    def _identities(self) -> dict[str, str]:
        found, folder = self._found_identities(), self.layout.data
        for name, label_set in self._trained_on.items():
            if label_set.identity and found.get(name, label_set.identity) != label_set.identity:
                raise UserError(
                    f"The {name} labels of {folder} come from another teacher than the model's. Use its corpus."
                )
        return found

    @functools.cached_property
    def _check_teacher(self) -> TeacherCheck:
        return TeacherCheck(self.layout.label_dir, self._identities)

    @functools.cached_property
    def label_sets(self) -> dict[str, LabelSet]:
        """The label sets from files. Where the teacher is unknown, a few example labels stand in for its identity."""
        examples: dict[str, dict[str, str]] = {name: {} for name in self.symbols}
        names = self.layout.splits_found() if self.symbols else []
        for name in [name for name in names if name == "valid"] + [name for name in names if name[:5] == "train"][:1]:
            try:
                split = self.split(name)
            except StorageError:
                raise
            except UserError:  # a split that the run needs is refused when it is opened
                continue
            for audio, row in split.examples().items():
                for (label, symbols), rows in zip(self.symbols.items(), split.first_labels(row)):
                    words = map(str, rows) if self.layout.numpy_labels else (symbols[row] for row in rows)
                    examples[label][audio + ".npy" * self.layout.numpy_labels] = " ".join(words)
            break
        return {
            name: LabelSet(name, self.options.label_rate, tuple(rows), None, self._identities.get(name), examples[name])
            for name, rows in self.symbols.items()
        }

    def manifest(self, name: str) -> AnyManifest:
        """The clips of a split, unchecked and without their labels."""
        return Manifest(self._at_start(self._folder.manifest(name)), self._folder.data)

    def split(self, name: str) -> Split:
        if name not in self._open:
            self._open = {**dict(list(self._open.items())[1 - _OPEN_SPLITS :]), name: self._read_whole(name)}
        return self._open[name]

    def _read_whole(self, name: str) -> Split:
        """Read a split, and read it again if its files were replaced meanwhile."""
        paths = [self._folder.manifest(name), *(self.layout.labels(name, label) for label in self.symbols)]
        while True:
            places = [self._at_start(path) for path in paths]
            try:
                split = self._read(*places)
            except UserError:
                if places == [self._at_start(path) for path in paths]:
                    raise
            else:
                if places == [self._at_start(path) for path in paths]:
                    return split

    def _label_files(self, manifest: AnyManifest, files: list[Path]) -> list[Labels]:
        read, sets = numpy_labels if self.layout.numpy_labels else text_labels, zip(self.symbols.items(), files)
        return [read(file, manifest, symbols, self.layout.dictionary(label)) for (label, symbols), file in sets]

    def _read(self, manifest_file: Path, *label_files: Path) -> Split:
        manifest = Manifest(manifest_file, self._folder.data)
        labels = self._label_files(manifest, list(label_files))
        split = Split(manifest, labels, self.options)
        split.check_lengths()
        for label, lines in zip(self.symbols, labels):
            self._check_teacher(label, lines, manifest)
        return split

    def contents(self, name: str) -> dict[str, str]:
        """A digest of each file of a split, which does not depend on where the corpus lies."""
        split = self.split(name)
        labels = {f"{name}.{label}": lines.content for label, lines in zip(self.symbols, split.labels)}
        return {f"{name}.tsv": split.manifest.content(), **labels}

    def check(self, name: str, clips: int) -> None:
        """Check a split's manifest and labels, and open so many `clips` to catch a wrong folder or sample rate."""
        split = self.split(name)
        tried = split.spread_rows(clips)
        split.check_audio(tried, most_failures=len(tried) / 2)

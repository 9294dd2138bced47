"""A corpus and its splits. Opening a split checks it, so training and `mert check` refuse the same things."""

import functools
from fractions import Fraction

import numpy as np

from mert_plugin.config.options import TaskOptions
from mert_plugin.data.audio import ClipError, open_clip
from mert_plugin.data.dictionary import read_dictionary
from mert_plugin.data.labels import Labels, numpy_labels, text_labels
from mert_plugin.data.layout import Layout
from mert_plugin.data.manifest import Manifest
from mert_plugin.errors import UserError

TOLERANCE_SECONDS = 0.1  # between the length of a clip and that of its labels, as in fairseq
_OPEN_SPLITS = 4


class Split:
    def __init__(self, manifest: Manifest, labels: list[Labels], options: TaskOptions) -> None:
        self.manifest, self.labels, self.options = manifest, labels, options
        self.samples_per_label = Fraction(1)
        if labels:
            self.samples_per_label = options.sample_rate / Fraction(options.label_rate).limit_denominator(1000)

    def label_count(self, samples: int) -> int:
        return int(samples / self.samples_per_label)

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
        return np.flatnonzero(keep & (samples <= (self.options.max_keep_size or np.inf)))

    def check_lengths(self) -> None:
        options, rows = self.options, self.rows
        if not len(self.manifest):
            raise UserError(f"{self.manifest.path} lists no clips. Add music, and run `mert prepare` again.")
        if not len(rows):
            samples = self.manifest.samples
            raise UserError(
                f"No clip of {self.manifest.path} is left: they have {samples.min()} to {samples.max()} samples, but "
                f"task.min_sample_size={options.min_sample_size} and task.max_keep_size={options.max_keep_size}."
            )
        seconds = self.manifest.samples[rows] / options.sample_rate
        for labels in self.labels:
            counts = labels.counts[rows]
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
        """What the header of a clip shows to be wrong."""
        try:
            with open_clip(self.manifest.audio(row), self.options.sample_rate) as clip:
                listed = self.manifest.samples[row]
                if not 0 <= clip.frames - listed <= TOLERANCE_SECONDS * clip.samplerate:
                    raise ClipError(f"it has {clip.frames} samples, but the manifest says {listed}")
        except ClipError as error:
            return f"{self.manifest.where(row)}: {self.manifest.audio(row)}: {error}"
        return None

    def check_audio(self, rows: np.ndarray, most_failures: float) -> None:
        problems = [problem for problem in map(self.audio_problem, rows) if problem]
        if len(problems) > most_failures:
            raise UserError(
                f"{problems[0]}. {len(problems)} of {len(rows)} clips tried cannot be used. Check the audio folder on "
                "the manifest's first line; `mert prepare` resamples audio, and `mert check` lists every bad clip."
            )


class Corpus:
    def __init__(self, layout: Layout, options: TaskOptions) -> None:
        self.layout, self.options = layout, options
        self._open: dict[str, Split] = {}

    @functools.cached_property
    def symbols(self) -> dict[str, list[str]]:
        """For each label set from files, the symbol of each embedding row."""
        layout = self.layout
        example = next((name for name in layout.splits_found() if name.startswith("train")), "train")
        return {
            name: read_dictionary(layout.dictionary(name), layout.labels(example, name))
            for name in self.options.file_labels
        }

    def split(self, name: str) -> Split:
        if name not in self._open:
            layout, manifest = self.layout, Manifest(self.layout.manifest(name))
            read = numpy_labels if layout.numpy_labels else text_labels
            labels = [
                read(layout.labels(name, label), manifest, symbols, layout.dictionary(label))
                for label, symbols in self.symbols.items()
            ]
            split = Split(manifest, labels, self.options)
            split.check_lengths()
            self._open = {**dict(list(self._open.items())[1 - _OPEN_SPLITS :]), name: split}
        return self._open[name]

    def check(self, name: str, clips: int) -> None:
        """Everything but the audio, and the headers of some `clips`: enough to show a wrong folder or sample rate."""
        split = self.split(name)
        tried = split.rows[np.unique(np.linspace(0, len(split.rows) - 1, clips).astype(int))]
        split.check_audio(tried, most_failures=len(tried) / 2)

"""What `mert predict` writes: a CSV file, and beside it a folder of beats, segments and plots."""

import csv
import io
import itertools
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mert_plugin.core.files import as_cell, csv_text, digest, file_digest, named_path, path_cell, whole_file, write_text
from mert_plugin.core.outputs import Output, Provenance
from mert_plugin.core.parallel import batches
from mert_plugin.core.processes import usable_cores
from mert_plugin.data.targets import Target
from mert_plugin.dsp.decoding import decode, windows
from mert_plugin.dsp.music import Segment
from mert_plugin.dsp.spectra import FFT_SAMPLES, LogMel, mel_filters
from mert_plugin.encoders.checkpoints.format import Checkpoint, weights_identity
from mert_plugin.inference import migration
from mert_plugin.inference.predict import BeatPrediction, ClipPrediction, Prediction, Predictor, SegmentPrediction
from mert_plugin.inference.results import AudioFile, run_identities, update

logger = logging.getLogger(__name__)

_BEATS, _DOWNBEATS, _SEGMENTS, _PLOT = ".beats.txt", ".downbeats.txt", ".lab", ".png"
_LONGEST_STEM_BYTES = 200
_FILES_AT_ONCE = 128  # the most predictions that may wait for an earlier one, and so be lost in a kill
_SAVE_SECONDS = 1.0
_SAVE_SHARE = 0.05  # the largest share of time spent saving: a long file is saved less often

_RATE_HZ, _HOP_SAMPLES, _BINS, _WINDOW_FRAMES = 16_000, 320, 96, 3000  # of a plot's spectrogram
_STRIP_SECONDS, _MOST_STRIPS = 30, 16  # a longer track gets longer strips
_MOST_COLUMNS, _RANGE_NATS = 3000, 14
_TICKS_HZ = (250, 1000, 4000)


def _times_text(times: Iterable[float]) -> bytes:
    """One time on each line, which Sonic Visualiser imports as time instants and Audacity as point labels."""
    return "".join(f"{time:.3f}\n" for time in times).encode()


def _segments_text(segments: Iterable[Segment]) -> bytes:
    """A .lab file. Its fields are separated by tabs, because Audacity needs those."""
    return "".join(f"{start:.3f}\t{end:.3f}\t{' '.join(label.split())}\n" for start, end, label in segments).encode()


def _spectrogram(blocks: Iterator[np.ndarray]) -> np.ndarray:
    """Return log-mel power, [frames, bins]."""
    transform, size = LogMel(_RATE_HZ, _HOP_SAMPLES, _BINS), _WINDOW_FRAMES * _HOP_SAMPLES
    pieces = (transform(torch.from_numpy(audio)[None])[0, :_WINDOW_FRAMES] for audio, _ in windows(blocks, size, size))
    return np.concatenate([piece.half().numpy() for piece in pieces])


def _caption(prediction: Prediction) -> str:
    if isinstance(prediction, ClipPrediction):
        return prediction.label or ", ".join(f"{name} {value:.3g}" for name, value in prediction.scores.items())
    if isinstance(prediction, BeatPrediction):
        return f"{prediction.tempo:.1f} BPM" if prediction.tempo else "no beats"
    return f"{len(prediction.segments)} segments"


def _draw(axes: Any, prediction: Prediction, start: float, end: float) -> None:
    if isinstance(prediction, BeatPrediction):
        for times, colour, width in ((prediction.beats, "white", 0.7), (prediction.downbeats, "cyan", 1.8)):
            if times is not None:
                axes.vlines(times[(times >= start) & (times <= end)], 0, _BINS, colors=colour, linewidths=width)
    elif isinstance(prediction, SegmentPrediction):
        for segment in (each for each in prediction.segments if each.end > start and each.start < end):
            axes.axvline(segment.start, color="white", linewidth=0.9)
            style = {"color": "white", "fontsize": 8, "rotation": 90, "va": "top", "clip_on": True}
            left = max(segment.start, start) + (end - start) / 300
            axes.text(left, _BINS - 2, segment.label, parse_math=False, **style)


def _plot(audio: Path, prediction: Prediction) -> bytes:
    """Return a PNG of the prediction over the spectrogram, in which time runs through strips like lines of text."""
    from matplotlib.figure import Figure  # it takes a while to import

    frames, rate_hz = decode(audio, _RATE_HZ, _spectrogram), _RATE_HZ / _HOP_SAMPLES
    count = min(_MOST_STRIPS, max(1, round(len(frames) / rate_hz / _STRIP_SECONDS)))
    size, top = math.ceil(len(frames) / count), float(frames.max())
    levels = {"vmin": top - _RANGE_NATS, "vmax": top}
    ticks = mel_filters(_RATE_HZ, _BINS)[[hz * FFT_SAMPLES // _RATE_HZ for hz in _TICKS_HZ]].argmax(axis=1)
    figure = Figure(figsize=(16, 0.8 + 1.9 * count), layout="constrained")
    for strip, axes in enumerate(figure.subplots(count, squeeze=False)[:, 0]):
        own, start = frames[strip * size : (strip + 1) * size], strip * size / rate_hz
        image, extent = own[:: math.ceil(size / _MOST_COLUMNS)].T, (start, start + len(own) / rate_hz, 0, _BINS)
        axes.imshow(image.astype(np.float32), "magma", aspect="auto", origin="lower", extent=extent, **levels)
        _draw(axes, prediction, start, start + size / rate_hz)
        axes.set(xlim=(start, start + size / rate_hz), ylim=(0, _BINS), ylabel="Hz")
        axes.set_yticks(ticks, map(str, _TICKS_HZ))
    axes.set_xlabel("seconds")
    name = audio.name.encode(errors="replace").decode()
    figure.suptitle(f"{name}: {_caption(prediction)}"[:200], parse_math=False)
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return file.getvalue()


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
        for suffix, (name, written) in self.written.pop(row, {}).items():
            self._freed[row, suffix] = Path(name).name
            self._taken.discard(name.casefold())
            if not (path := self._folder / Path(name).name).is_file():
                continue
            if file_digest(path) == written:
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


def _columns(target: Target) -> list[str]:
    """The prediction, and for a whole clip each output's score. Those tell the file from a table of labels."""
    if target.kind == "segments":
        return [target.name]
    if target.kind == "beats":
        further = [*["downbeats"] * (len(target.outputs) - 1), "tempo"]
        return [target.name, *(f"predicted_{name}" if name == target.name.casefold() else name for name in further)]
    answers = target.outputs if target.kind == "regression" else [target.name]
    return [*answers, *(f"score_{name}" for name in target.outputs)]


def _suffixes(target: Target) -> list[str]:
    """The endings of the annotation files that each row names."""
    return {"beats": [_BEATS, _DOWNBEATS][: len(target.outputs)], "segments": [_SEGMENTS]}.get(target.kind, [])


class AnswerFile:
    """The `ResultStore` of predictions. The file grows as they are made, and is valid at every moment."""

    keeps_order = True

    def __init__(
        self, output: Output, checkpoint: Checkpoint, files: Sequence[Path], plots: bool, precision: str | None
    ) -> None:
        """Keep this model's earlier predictions. Replace an earlier checkpoint's, if `files` covers all their audio."""
        earlier = output.earlier.progress if output.earlier else {}
        self._output, self._audio, self._plots = output, files, plots
        self._predictor = predictor = Predictor(checkpoint, precision=precision or earlier.get("precision"))
        self._header, self._suffixes = ["path", *_columns(predictor.target)], _suffixes(predictor.target)
        self._model = weights_identity(checkpoint.weights)
        self._model += f" in {predictor.precision}" * (predictor.precision != "fp32")
        self._subjects = {"another model": run_identities(checkpoint, output.folder)}
        self._is_saved, self._due = True, 0.0
        self.rows = {} if output.is_empty() else self._read()  # by their first cell
        if "model" not in earlier:
            migration.require_same_predictions(output, self.rows, files, predictor)
            earlier["model"] = self._model
        output.require_same(Provenance(subjects=self._subjects))
        output.require_own([output.path.name])
        if earlier["model"] != self._model:
            if others := self.rows.keys() - set(map(self._name, files)):
                raise output.refusal(
                    f"holds predictions of another checkpoint or precision for other audio, such as {min(others)}"
                )
            self.rows = {}
        self._files = AnnotationFolder(output.path, earlier.get("files", {}))
        self._keys: dict[str, str] = dict(earlier.get("rows", {}))  # by row, a digest of the model and the audio
        self._earlier_keys = dict(self._keys)
        self._earlier_rows = {key: name for name, key in self._keys.items()}

    def _read(self) -> dict[str, list[str]]:
        with (
            suppress(csv.Error),
            open(self._output.path, encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            if next(reader := csv.reader(file), None) == [*map(as_cell, self._header)]:
                rows = list(reader)
                if all(len(row) == len(self._header) for row in rows):
                    renamed = [[migration.row_name(name, self._output.folder), *cells] for name, *cells in rows]
                    self._is_saved = renamed == rows
                    return {row[0]: row for row in renamed}
        raise self._output.refusal("holds something other than this model's predictions")

    def update(self) -> Iterator[AudioFile]:
        for some in batches(self._audio, _FILES_AT_ONCE):
            yield from update(self, some, self._predictor, usable_cores())

    def _name(self, audio: Path) -> str:
        return path_cell(audio, self._output.folder)

    def _key(self, audio: AudioFile) -> str:
        return digest(self._model, audio.digest)

    def _is_current(self, name: str, key: str) -> bool:
        return name in self.rows and self._keys.get(name) == key

    def _former_row(self, key: str) -> str | None:
        """Return the row that an earlier command wrote for this content, if its audio is no longer there."""
        name = self._earlier_rows.get(key)
        return None if name is None or os.path.lexists(named_path(name, self._output.folder)) else name

    def has(self, audio: AudioFile) -> bool:
        key = self._key(audio)
        return self._earlier_keys.get(self._name(audio.path)) == key or self._former_row(key) is not None

    def reuse(self, audio: AudioFile) -> bool:
        name, key = self._name(audio.path), self._key(audio)
        if (former := self._former_row(key)) and former != name and former in self.rows:
            _, *cells = self.rows.pop(former)
            if self._is_current(name, key):  # it was a second copy, with a row of its own
                self._files.forget(former)
            else:
                self._files.rename(former, name)
                self.rows[name], self._keys[name] = [name, *cells], key
            self._is_saved = False
        return self._is_current(name, key) and self._files.has(name, [*self._suffixes, *[_PLOT] * self._plots])

    def add(self, audio: AudioFile, result: Prediction) -> None:
        name, key = self._name(audio.path), self._key(audio)
        if not self._is_current(name, key):
            self._files.forget(name)
        self.rows[name] = [name, *self._cells(name, audio.path, result)]
        if self._plots:
            self._files.write(name, audio.path, _PLOT, _plot(audio.path, result))
        self._is_saved, self._keys[name] = False, key
        if time.monotonic() >= self._due:
            self.save()

    def discard(self, audio: AudioFile) -> None:
        if audio.digest and (name := self._name(audio.path)) in self.rows:  # without one, it may only be out of reach
            del self.rows[name]
            self._files.forget(name)
            self._is_saved = False

    def _cells(self, name: str, audio: Path, prediction: Prediction) -> list[str]:
        if isinstance(prediction, SegmentPrediction):
            return [self._files.write(name, audio, _SEGMENTS, _segments_text(prediction.segments))]
        if isinstance(prediction, BeatPrediction):
            lists = (times for times in (prediction.beats, prediction.downbeats) if times is not None)
            files = [self._files.write(name, audio, *pair) for pair in zip(self._suffixes, map(_times_text, lists))]
            return [*files, f"{prediction.tempo:.2f}" if prediction.tempo else ""]
        numbers = [f"{value:.6g}" for value in prediction.scores.values()]
        return [*(numbers if self._predictor.target.kind == "regression" else [prediction.label]), *numbers]

    def save(self) -> None:
        if self._is_saved and not self._output.is_empty():
            return
        start, output = time.monotonic(), self._output
        write_text(output.staged / output.path.name, csv_text([self._header, *self.rows.values()]))
        progress = {
            "model": self._model,
            "precision": self._predictor.precision,
            "rows": {name: key for name, key in self._keys.items() if name in self.rows},
            "files": self._files.written,
        }
        output.publish(Provenance(subjects=self._subjects, progress=progress))
        end = time.monotonic()
        self._is_saved, self._due = True, end + max(_SAVE_SECONDS, (end - start) / _SAVE_SHARE)

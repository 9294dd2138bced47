"""The CSV file of `mert predict`. It grows as predictions are made, and is valid at every moment."""

import csv
import itertools
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from mert_plugin.core.files import as_cell, csv_text, digest, file_digest, named_path, path_cell, whole_file, write_text
from mert_plugin.core.outputs import Output, Provenance
from mert_plugin.core.parallel import batches
from mert_plugin.data.targets import Target
from mert_plugin.dsp.decoding import Damage, DecodeError
from mert_plugin.dsp.music import Segment
from mert_plugin.encoders.checkpoints.format import Checkpoint, weights_identity
from mert_plugin.inference.identity import run_identities
from mert_plugin.inference.predict import BeatPrediction, ClipPrediction, Prediction, Predictor, SegmentPrediction
from mert_plugin.inference.results import SAMPLES_COMPARED, audio_digest

logger = logging.getLogger(__name__)


# The files beside the CSV file of `mert predict`: beats, segments and plots.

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


_SAVE_SECONDS = 1.0
_FILES_AT_ONCE = 128  # are digested and then decoded, while they are still in the system's cache
_SAVE_SHARE = 0.05  # the largest share of time spent saving: a long file is saved less often
_BEATS, _DOWNBEATS, _SEGMENTS, _PLOT = ".beats.txt", ".downbeats.txt", ".lab", ".png"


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
    def __init__(
        self,
        output: Output,
        checkpoint: Checkpoint,
        files: Sequence[Path],
        plots: bool = False,
        precision: str | None = None,
    ) -> None:
        """Keep this model's earlier predictions. Replace an earlier checkpoint's, if `files` covers all their audio."""
        begun = (
            None if output.is_empty() else (output.earlier.progress if output.earlier else {}).get("precision", "fp32")
        )
        self._output, self._predictor = output, Predictor(checkpoint, precision=precision or begun)
        self._suffixes, self._plots = _suffixes(self._predictor.target), plots
        self._header, self._model = ["path", *_columns(self._predictor.target)], weights_identity(checkpoint.weights)
        self._model += f" in {self._predictor.precision}" * (self._predictor.precision != "fp32")
        self._subjects = {"another model": run_identities(checkpoint, output.folder)}
        self._is_saved, self._due = True, 0.0
        self.rows = {} if output.is_empty() else self._read()  # by their first cell
        if output.earlier is None and not output.is_empty():
            if self.rows and not self._reproduces(files):
                raise output.refusal("holds predictions that could not be matched to this model")
            output.earlier = Provenance(files=output.as_found([output.path.name]), progress={"model": self._model})
        output.require_same(Provenance(subjects=self._subjects))
        output.require_own([output.path.name])
        progress = output.earlier.progress if output.earlier else {}
        self._files = AnnotationFolder(output.path, {self._renamed(n): f for n, f in progress.get("files", {}).items()})
        if progress.get("model") != self._model:
            if others := self.rows.keys() - {self._name(audio) for audio in files}:
                raise output.refusal(
                    f"holds predictions of another checkpoint or precision for other audio, such as {min(others)}"
                )
            self.rows = {}
        # For each row, a digest of the model and the audio.
        self._seals: dict[str, str] = {self._renamed(name): seal for name, seal in progress.get("rows", {}).items()}
        self._former = {seal: name for name, seal in self._seals.items()}

    def _read(self) -> dict[str, list[str]]:
        with (
            suppress(csv.Error),
            open(self._output.path, encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            if next(reader := csv.reader(file), None) == [*map(as_cell, self._header)]:
                rows = list(reader)
                if all(len(row) == len(self._header) for row in rows):
                    renamed = [[self._renamed(name), *cells] for name, *cells in rows]
                    self._is_saved = renamed == rows
                    return {row[0]: row for row in renamed}
        raise self._output.refusal("holds something other than this model's predictions")

    def _reproduces(self, files: Sequence[Path]) -> bool:
        """Tell whether this model reproduces the scores in a file that has no record of its model."""
        paths = {name: named_path(name, self._output.folder) for name in self.rows} | {
            self._name(each): each for each in files
        }
        found = ((path, self.rows[name]) for name, path in paths.items() if name in self.rows and path.is_file())
        for audio, row in itertools.islice(found, SAMPLES_COMPARED):
            (prediction,) = self._predictor.for_files([audio])
            if isinstance(prediction, DecodeError):
                continue
            if not isinstance(prediction, ClipPrediction):
                return False
            with suppress(ValueError):
                scores = list(prediction.scores.values())
                if np.allclose(np.array(row[-len(scores) :], float), scores, rtol=1e-2, atol=1e-9):
                    return True
        return False

    def _name(self, audio: Path) -> str:
        return path_cell(audio, self._output.folder)

    def _renamed(self, name: str) -> str:
        """A row's name as it is written now. Earlier releases put an apostrophe before some, or kept raw bytes."""
        audio = named_path(name, folder := self._output.folder)
        return self._name(folder / name[1:] if as_cell(name[1:]) == name and not os.path.lexists(audio) else audio)

    def answer(self, files: Sequence[Path]) -> Iterator[tuple[Path, Damage | DecodeError]]:
        """Predict for each file, unless this model's prediction for its current content is already stored."""
        for some in batches(files, _FILES_AT_ONCE):
            lacking = {}
            for audio in some:
                name, content = self._name(audio), audio_digest(audio)
                self._follow_move(name, seal := digest(self._model, content))
                if self._is_current(name, seal) and self._files.has(name, [*self._suffixes, *[_PLOT] * self._plots]):
                    yield audio, Damage()
                else:
                    lacking[audio] = content
            damages = [Damage() for _ in lacking]
            with closing(self._predictor.for_files(list(lacking), damages)) as predictions:
                for (audio, content), damage, prediction in zip(lacking.items(), damages, predictions):
                    self._store(audio, content, prediction)
                    yield audio, prediction if isinstance(prediction, DecodeError) else damage

    def _is_current(self, name: str, seal: str) -> bool:
        return name in self.rows and self._seals.get(name) == seal

    def _store(self, audio: Path, content: str, prediction: Prediction | DecodeError) -> None:
        name, seal = self._name(audio), digest(self._model, content)
        if isinstance(prediction, DecodeError):
            if content and name in self.rows:  # the prediction for the file's earlier content
                del self.rows[name]
                self._files.forget(name)
                self._is_saved = False
            return
        if not self._is_current(name, seal):
            self._files.forget(name)
        self.rows[name] = [name, *self._cells(name, audio, prediction)]
        if self._plots:
            from mert_plugin.inference.plots import plot  # matplotlib takes a while to import

            self._files.write(name, audio, _PLOT, plot(audio, prediction))
        self._is_saved, self._seals[name] = False, seal
        if time.monotonic() >= self._due:
            self.save()

    def _follow_move(self, name: str, seal: str) -> None:
        """If this audio had another name that is gone now, it takes over that row."""
        former = self._former.get(seal, name)
        if former == name or self._seals[former] != seal or former not in self.rows or not self._is_gone(former):
            return
        _, *cells = self.rows.pop(former)
        if self._is_current(name, seal):  # it was a second copy, with a row of its own
            self._files.forget(former)
        else:
            self._files.rename(former, name)
            self.rows[name], self._seals[name] = [name, *cells], seal
        self._is_saved = False

    def _cells(self, name: str, audio: Path, prediction: Prediction) -> list[str]:
        if isinstance(prediction, SegmentPrediction):
            return [self._files.write(name, audio, _SEGMENTS, segments_text(prediction.segments))]
        if isinstance(prediction, BeatPrediction):
            lists = (times for times in (prediction.beats, prediction.downbeats) if times is not None)
            files = [self._files.write(name, audio, *pair) for pair in zip(self._suffixes, map(times_text, lists))]
            return [*files, f"{prediction.tempo:.2f}" if prediction.tempo else ""]
        numbers = [f"{value:.6g}" for value in prediction.scores.values()]
        return [*(numbers if self._predictor.target.kind == "regression" else [prediction.label]), *numbers]

    def _is_gone(self, name: str) -> bool:
        return not os.path.lexists(named_path(name, self._output.folder))

    def save(self) -> None:
        if self._is_saved and not self._output.is_empty():
            return
        start, output = time.monotonic(), self._output
        write_text(output.staged / output.path.name, csv_text([self._header, *self.rows.values()]))
        seals = {name: seal for name, seal in self._seals.items() if name in self.rows}
        progress = {"model": self._model, "rows": seals, "files": self._files.written}
        progress["precision"] = self._predictor.precision
        output.publish(Provenance(subjects=self._subjects, progress=progress))
        end = time.monotonic()
        self._is_saved, self._due = True, end + max(_SAVE_SECONDS, (end - start) / _SAVE_SHARE)

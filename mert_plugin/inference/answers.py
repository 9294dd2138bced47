"""The CSV file of `mert predict`. It grows as predictions are made, and is valid at every moment."""

import csv
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from mert_plugin.audio.decode import Damage, DecodeError
from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.checkpoints.weights import weights_identity
from mert_plugin.data.corpus.targets import Target
from mert_plugin.inference.annotation_files import AnnotationFolder, segments_text, times_text
from mert_plugin.inference.embedding_folder import SAMPLES_COMPARED, audio_digest
from mert_plugin.inference.identity import run_identities
from mert_plugin.inference.predict import BeatPrediction, ClipPrediction, Prediction, Predictor, SegmentPrediction
from mert_plugin.runtime.parallel import batches
from mert_plugin.storage.digests import digest
from mert_plugin.storage.outputs import Output, Work
from mert_plugin.storage.writes import write_text
from mert_plugin.tables.writing import as_cell, csv_text, named_path, path_cell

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
            output.earlier = Work(files=output.as_found([output.path.name]), progress={"model": self._model})
        output.require_same(Work(subjects=self._subjects))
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
        output.publish(Work(subjects=self._subjects, progress=progress))
        end = time.monotonic()
        self._is_saved, self._due = True, end + max(_SAVE_SECONDS, (end - start) / _SAVE_SHARE)

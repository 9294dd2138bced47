"""The model and the options of one `mert embed`. The model is loaded only if something has to be computed."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from mert_plugin.checkpoints.folder import checkpoint_file, is_model_name, without_own_prefix
from mert_plugin.config.paths import absolute
from mert_plugin.inference.collection.journal import audio_stamp
from mert_plugin.storage.digests import digest
from mert_plugin.storage.outputs import Output, Work

if TYPE_CHECKING:
    from mert_plugin.encoders.audio_encoder import AudioEncoder
    from mert_plugin.inference.embed import Embedder

MODEL, LAYERS, POOL = "model or checkpoint", "choice of --layers", "choice of --pool"  # keys of a record's settings
PRECISION, DTYPE, POOL_SECONDS = "--precision", "--dtype", "--pool-seconds"


def _local_model(source: str) -> Path | None:
    """Return the file or the Hugging Face folder that MODEL stands for, or None if it is not a path."""
    if is_model_name(source := without_own_prefix(source)):
        return None
    path = absolute(source)
    is_onnx = path.suffix.lower() == ".onnx" and not path.is_dir()
    return path if is_onnx or (path / "config.json").is_file() else checkpoint_file(path)


def with_later_settings(earlier: Work | None) -> Work | None:
    """Complete the record of the third release, which had no choice of these."""
    if earlier is None or not earlier.settings:
        return earlier
    return replace(earlier, settings={PRECISION: "fp32", DTYPE: "float32", POOL_SECONDS: None} | earlier.settings)


@dataclass
class Request:
    command: ClassVar[str] = "embed"
    is_searched: ClassVar[bool] = True  # whether the folder gets fingerprints and a search index

    model: str
    layers: Sequence[int] | None
    pool: bool
    window_seconds: float
    overlap_seconds: float
    local_rank: int = 0
    precision: str | None = None  # by default the folder's, or the device's for a new folder
    dtype: str = "float32"
    pool_seconds: float | None = None

    def __post_init__(self) -> None:
        self._path = path = _local_model(self.model)
        options = self.layers, self.pool, self.window_seconds, self.overlap_seconds
        self.identity = digest(str(path or self.model), *options, self.precision, self.dtype, self.pool_seconds)
        self._stamp = ""  # it changes with the model's files and with the options
        if path:
            # An ONNX file may keep its weights in other files, whose names begin like its own.
            start = "" if path.is_dir() else path.stem if path.suffix.lower() == ".onnx" else path.name
            files = (path if path.is_dir() else path.parent).iterdir()
            stamps = [(str(f), audio_stamp(f)) for f in sorted(files) if f.name.startswith(start) and not f.is_dir()]
            self._stamp = digest(stamps, *options)

    def begin(self, folder: Path, earlier: Work | None) -> None:
        """Take the precision with which the folder began. Load the model now, if the record does not spare that."""
        if self.precision is None and next(folder.rglob("*.npy"), None):
            self.precision = (earlier.settings if earlier else {}).get(PRECISION, "fp32")
        if not self._is_recorded(earlier):
            _ = self.embedder

    def prepare(self, output: Output, files: Sequence[Path]) -> None:
        """Do what only one rank may do, before any result is computed."""

    def _loaded(self) -> "AudioEncoder":
        import torch

        from mert_plugin.encoders.loading import load_encoder, placed

        if torch.cuda.is_available():
            torch.cuda.set_device(self.local_rank % torch.cuda.device_count())
        return placed(load_encoder(self._path or self.model), self.precision)

    @cached_property
    def embedder(self) -> "Embedder":
        from mert_plugin.inference.embed import Embedder, every_frame, summed

        windows, reduce = (self.window_seconds, self.overlap_seconds), summed if self.pool else every_frame
        return Embedder(self._loaded(), self.layers, *windows, reduce, self.pool_seconds)

    @property
    def _plain_settings(self) -> dict[str, object]:
        """The settings that are known without the model."""
        return {POOL: self.pool, PRECISION: self.precision, DTYPE: self.dtype, POOL_SECONDS: self.pool_seconds}

    @cached_property
    def settings(self) -> dict[str, object]:
        return self.embedder.settings | self._plain_settings | {PRECISION: self.embedder.model.precision}

    def _is_recorded(self, earlier: Work | None) -> bool:
        if not (earlier and self._stamp and earlier.progress.get("stamp") == self._stamp):
            return False
        return all(earlier.settings.get(name) == value for name, value in self._plain_settings.items())

    def work(self, folder: Path, earlier: Work | None) -> Work:
        """Return the record for `folder`. If its `earlier` record is of this very request, the model is not loaded."""
        if earlier and self._is_recorded(earlier):
            return earlier
        notes = {
            "model": str(self._path or self.model),
            "model_from_here": self._path and os.path.relpath(os.path.realpath(self._path), os.path.realpath(folder)),
            "stamp": self._stamp,
            "depth": self.embedder.model.depth,
            "windowing": asdict(self.embedder.windowing),
        }
        return Work(self.settings, progress=notes)

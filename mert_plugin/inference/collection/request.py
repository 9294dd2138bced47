"""The model and the options of one `mert embed`. The model is loaded only if something has to be computed."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from mert_plugin.checkpoints.folder import checkpoint_file, is_model_name, without_own_prefix
from mert_plugin.config.paths import absolute
from mert_plugin.inference.collection.journal import audio_stamp
from mert_plugin.storage.digests import digest
from mert_plugin.storage.outputs import Work

if TYPE_CHECKING:
    from mert_plugin.inference.embed import Embedder

MODEL, LAYERS, POOL = "model or checkpoint", "choice of --layers", "choice of --pool"  # keys of a record's settings


def _local_model(source: str) -> Path | None:
    """Return the file or the Hugging Face folder that MODEL stands for, or None if it is not a path."""
    if is_model_name(source := without_own_prefix(source)):
        return None
    path = absolute(source)
    is_onnx = path.suffix.lower() == ".onnx" and not path.is_dir()
    return path if is_onnx or (path / "config.json").is_file() else checkpoint_file(path)


@dataclass
class Request:
    model: str
    layers: Sequence[int] | None
    pool: bool
    window_seconds: float
    overlap_seconds: float
    local_rank: int = 0

    def __post_init__(self) -> None:
        self._path = path = _local_model(self.model)
        self._stamp = ""  # it changes with the model's files and with the options
        if path:
            # An ONNX file may keep its weights in other files, whose names begin like its own.
            start = "" if path.is_dir() else path.stem if path.suffix.lower() == ".onnx" else path.name
            files = (path if path.is_dir() else path.parent).iterdir()
            stamps = [(str(f), audio_stamp(f)) for f in sorted(files) if f.name.startswith(start) and not f.is_dir()]
            self._stamp = digest(stamps, self.layers, self.pool, self.window_seconds, self.overlap_seconds)

    @property
    def identity(self) -> str:
        return digest(str(self._path or self.model), self.layers, self.pool, self.window_seconds, self.overlap_seconds)

    @cached_property
    def embedder(self) -> "Embedder":
        import torch

        from mert_plugin.encoders.loading import best_device, load_encoder
        from mert_plugin.inference.embed import Embedder

        if (device := best_device()).type == "cuda":
            torch.cuda.set_device(device := torch.device("cuda", self.local_rank % torch.cuda.device_count()))
        model = load_encoder(self._path or self.model).to(device)
        return Embedder(model, self.layers, self.window_seconds, self.overlap_seconds)

    @cached_property
    def settings(self) -> dict[str, object]:
        return self.embedder.settings | {POOL: self.pool}

    def work(self, folder: Path, earlier: Work | None) -> Work:
        """Return the record for `folder`. If its `earlier` record is of this very request, the model is not loaded."""
        if earlier and self._stamp and earlier.progress.get("stamp") == self._stamp:
            return earlier
        notes = {
            "model": str(self._path or self.model),
            "model_from_here": self._path and os.path.relpath(os.path.realpath(self._path), os.path.realpath(folder)),
            "stamp": self._stamp,
            "depth": self.embedder.model.depth,
            "windowing": asdict(self.embedder.windowing),
        }
        return Work(self.settings, progress=notes)

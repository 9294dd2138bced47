"""`mert tokenize`: residual k-means on one layer of a model, and the file that stores it."""

import heapq
import logging
import math
import zipfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mert_plugin.core.errors import UserError
from mert_plugin.core.files import digest, file_digest, whole_file
from mert_plugin.core.outputs import Output, Provenance
from mert_plugin.core.processes import usable_cores
from mert_plugin.dsp.decoding import DecodeError, Window, blocks_of
from mert_plugin.inference.folder import MODEL
from mert_plugin.inference.tracks import Joined, through_model
from mert_plugin.inference.update import EmbedRequest

if TYPE_CHECKING:
    from torch import Tensor

    from mert_plugin.inference.embed import Embedder

logger = logging.getLogger(__name__)

_FILE, _FORMAT = "tokenizer.npz", 1
_CODEBOOKS, _SIZE = 8, 1024
_TOKENIZER = "tokenizer"  # the key of its digest in a record's settings
_FRAMES_PER_CODE, _MOST_FRAMES = 100, 400_000  # of the sample to which it is fitted


class Tokenizer(NamedTuple):
    model: str  # a digest
    layer: int
    mean: np.ndarray  # [width]
    centroids: np.ndarray  # [codebooks, size, width]


def read_tokenizer(file: Path) -> Tokenizer:
    if not file.is_file():
        raise UserError(f"{file.parent} has no {_FILE}. Give the --out folder of `mert tokenize`.")
    try:
        with np.load(file) as stored:
            if stored["format"] > _FORMAT:
                raise UserError(f"{file} has a format newer than this release's. Upgrade mert_plugin.")
            return Tokenizer(str(stored["model"]), int(stored["layer"]), stored["mean"], stored["centroids"])
    except (OSError, ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile):
        raise UserError(f"{file} is damaged. Restore it from a copy, or give another folder.") from None


@dataclass
class TokenRequest(EmbedRequest):
    """Whatever is not chosen is taken from the tokenizer, if there is one already."""

    command, is_searched = "tokenize", False

    dtype: str = "int16"
    codebooks: int | None = None
    size: int | None = None
    given: Path | None = None  # the folder in --tokenizer
    _file: Path | None = None
    _tokenizer: Tokenizer | None = None
    _digest: str | None = None  # of `_file`

    def _use(self, file: Path) -> None:
        self._file, self._tokenizer, self._digest = file, read_tokenizer(file), file_digest(file)
        codebooks, size, _ = self._tokenizer.centroids.shape
        for flag, chosen, own in (("codebooks", self.codebooks, codebooks), ("size", self.size, size)):
            if chosen not in (None, own):
                raise UserError(
                    f"{file} was fitted with --{flag} {own}. Leave out --{flag}, or fit a new one elsewhere."
                )

    def begin(self, folder: Path, earlier: Provenance | None) -> None:
        if self.given or (folder / _FILE).is_file():
            self._use((self.given or folder) / _FILE)
        super().begin(folder, earlier)

    def prepare(self, output: Output, files: Sequence[Path]) -> None:
        own = output.folder / _FILE
        if self._file is None and own.is_file():  # another rank has just fitted it
            self._use(own)
            self._check(self.embedder)
        begun = output.earlier.settings.get(_TOKENIZER) if output.earlier else None
        begun = file_digest(own) if own.is_file() else begun
        if begun and begun != self._digest:
            raise output.refusal(f"was begun with another tokenizer, or has lost its {_FILE}")
        if own.is_file():
            return
        if self._file:
            with whole_file(own) as file:
                file.write(self._file.read_bytes())
        else:
            fitted = self._fitted(files)
            with whole_file(own) as file:
                np.savez(file, format=_FORMAT, **fitted._asdict())
        self._use(own)

    @property
    def _plain_settings(self) -> dict[str, object]:
        return super()._plain_settings | {_TOKENIZER: self._digest}

    @cached_property
    def embedder(self) -> "Embedder":
        from mert_plugin.inference.embed import Embedder
        from mert_plugin.teachers.model import clustered_layer

        if not (model := self._loaded()).gives_frames:
            raise UserError(f"{self.model} gives one vector for a clip, but tokens need frames. Choose another model.")
        layers = self.layers or [self._tokenizer.layer if self._tokenizer else clustered_layer(model.depth)]
        self._check(embedder := Embedder(model, layers, self.window_seconds, self.overlap_seconds, self._codes))
        return embedder

    @staticmethod
    def _source(embedder: "Embedder") -> tuple[str, int]:
        return digest(embedder.settings[MODEL]), embedder.layers[0] % (embedder.model.depth + 1)

    def _check(self, embedder: "Embedder") -> None:
        if self._tokenizer is None:
            return
        model, layer = self._source(embedder)
        if model != self._tokenizer.model:
            raise UserError(f"{self._file} was fitted to another model than {self.model}. Give that model.")
        if layer != self._tokenizer.layer:
            raise UserError(f"{self._file} was fitted to layer {self._tokenizer.layer}. Leave out --layer.")

    @cached_property
    def _on_device(self) -> list["Tensor"]:
        import torch

        assert self._tokenizer is not None
        return [torch.from_numpy(array).to(self.embedder.model.device) for array in self._tokenizer[2:]]

    def _codes(self, states: "Tensor") -> "Tensor":
        import torch

        from mert_plugin.teachers.clustering import residual_codes

        mean, centroids = self._on_device
        return torch.stack(residual_codes(states[0] - mean, centroids.unbind())).to(torch.int16)

    def _fitted(self, files: Sequence[Path]) -> Tokenizer:
        import torch

        from mert_plugin.teachers.clustering import residual_centroids

        size = self.size or _SIZE
        frames = self._sample(files, min(_FRAMES_PER_CODE * size, _MOST_FRAMES))
        if len(frames) < size:
            raise UserError(f"The audio has {len(frames)} frames, fewer than {size} codes. Add audio, or lower --size.")
        logger.info("Fitting the tokenizer to %d frames.", len(frames))
        frames -= (mean := frames.mean(axis=0, dtype=np.float64).astype(np.float32))
        centroids = residual_centroids(torch.from_numpy(frames), [size] * (self.codebooks or _CODEBOOKS))
        return Tokenizer(*self._source(self.embedder), mean, torch.stack(centroids).numpy())

    def _sample(self, files: Sequence[Path], wanted: int) -> np.ndarray:
        """Return about `wanted` frames [frames, width], from windows that are spread over all files."""
        from mert_plugin.inference.embed import Embedder

        plain = Embedder(self.embedder.model, self.embedder.layers, self.window_seconds, self.overlap_seconds)
        windowing, order = plain.windowing, np.random.default_rng(0).permutation(len(files))
        each = math.ceil(wanted / len(files) / (windowing.frames - 2 * windowing.margin))

        def windows(index: int, result: object) -> list[Window]:
            rng, blocks = np.random.default_rng(index), blocks_of(files[order[index]], windowing.sample_rate_hz)
            return heapq.nsmallest(each, windowing.cut(blocks), key=lambda _: rng.random())

        parts, count = [np.zeros((0, plain.model.width), np.float32)], 0
        with closing(through_model(len(files), windows, windowing, lambda: plain, Joined, usable_cores())) as results:
            for _, result in results:
                if not isinstance(result, DecodeError):  # it is reported when its codes are due
                    parts.append(result.finish()[0])
                    if (count := count + len(parts[-1])) >= wanted:
                        break
        return np.concatenate(parts)

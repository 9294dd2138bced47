"""Encode the windows of many files in shared batches."""

from collections.abc import Sequence

import numpy as np
import torch

from mert_plugin.audio.windowing import Window
from mert_plugin.inference.collection.results import Piece
from mert_plugin.inference.embed import Embedder

# A batch holds at most this many values in each layer, and at most this much audio. A CPU is fastest while the
# activations fit its caches; a GPU needs enough work to hide the cost of starting each kernel.
_BATCH_VALUES = {"cpu": 1 << 19, "cuda": 1 << 24}
_BATCH_SECONDS = {"cpu": 80, "cuda": 640}
_LEAST_FILLED = {"cpu": 0.9, "cuda": 0.5}  # the shortest window of a batch, as a share of the longest
_BATCHES_SORTED = 4  # how many batches' windows are sorted by length together


class Batcher:
    def __init__(self, embedder: Embedder, pool: bool) -> None:
        self._model, self._layers, self._pool = embedder.model, embedder.layers, pool
        model, kind = embedder.model, embedder.model.device.type
        most = _BATCH_VALUES[kind] // model.width * model.framing.hop_samples
        self._batch_samples = min(most, _BATCH_SECONDS[kind] * model.sample_rate)
        self._least_filled = _LEAST_FILLED[kind]

    @property
    def wanted_samples(self) -> int:
        """How much audio to give `encode` at once. Whole frames take so much memory that it is then one batch."""
        return self._batch_samples * (_BATCHES_SORTED if self._pool else 1)

    def encode(self, windows: Sequence[Window]) -> list[Piece]:
        """Return a piece for each window, in order. Windows of similar length share a batch."""
        lengths = [len(window.samples) for window in windows]
        waiting = sorted(range(len(windows)), key=lambda index: -lengths[index])
        pieces: dict[int, Piece] = {}
        while waiting:
            longest = lengths[waiting[0]]
            fitting = waiting[: max(1, self._batch_samples // longest)]
            batch = [index for index in fitting if lengths[index] >= self._least_filled * longest]
            try:
                pieces.update(zip(batch, self._pieces([windows[index] for index in batch])))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self._batch_samples = len(batch) // 2 * longest
            else:
                del waiting[: len(batch)]
        return [pieces[index] for index in range(len(windows))]

    @torch.no_grad()
    def _pieces(self, windows: Sequence[Window]) -> list[Piece]:
        states = self._model([torch.from_numpy(window.samples) for window in windows])
        layers = [states.layers[layer] for layer in self._layers]
        kept = [range(frames)[window.kept] for window, frames in zip(windows, states.frames.tolist())]
        if not self._pool:
            values = torch.stack(layers, dim=1).float().cpu().numpy()
            return [Piece(row[:, span.start : span.stop], len(span)) for row, span in zip(values, kept)]
        is_kept = np.zeros((len(windows), 1, layers[0].shape[1]), np.float32)
        for row, span in zip(is_kept, kept):
            row[0, span.start : span.stop] = 1
        weights = torch.from_numpy(is_kept).to(layers[0].device)
        sums = torch.cat([weights @ layer.float() for layer in layers], dim=1).cpu().numpy()
        return [Piece(row, len(span)) for row, span in zip(sums, kept)]

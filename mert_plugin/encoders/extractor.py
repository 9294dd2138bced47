"""The one way in which commands run a trained model: in batches, without gradients, and only as deep as needed."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mert_plugin.encoders.audio_encoder import AudioEncoder
from mert_plugin.encoders.precision import Products

T = TypeVar("T")

# A batch holds at most this many values in each layer, and at most this much audio. A CPU is fastest while the
# activations fit its caches; a GPU needs enough work to hide the cost of starting each kernel.
_BATCH_VALUES = {"cpu": 1 << 19, "cuda": 1 << 24}
_BATCH_SECONDS = {"cpu": 80, "cuda": 640}
_LEAST_FILLED = {"cpu": 0.9, "cuda": 0.5}  # the shortest clip of a batch, as a share of the longest


class Extractor:
    """Make a new one if the model's weights, device or precision change."""

    def __init__(self, model: AudioEncoder, layers: Sequence[int] | None = None) -> None:
        """Layer 0 is the first layer's input, and negative layers count from the model's output."""
        self.model, every = model, range(model.depth + 1)
        self.layers = list(every) if layers is None else [every[layer] for layer in layers]
        self._products = Products(model, model.device, model.precision)
        kind = "cuda" if model.device.type == "cuda" else "cpu"
        most = _BATCH_VALUES[kind] // model.width * model.framing.hop_samples
        self.batch_samples = min(most, _BATCH_SECONDS[kind] * model.sample_rate)
        self._least_filled = _LEAST_FILLED[kind]

    def encode(self, clips: Sequence[np.ndarray | Tensor], reduce: Callable[[int, Tensor], T]) -> list[T]:
        """Return `reduce` of each clip's index and its states, which are float32 [layers, frames, width].

        Clips of similar length share a batch. A batch that does not fit the device is halved.
        """
        waiting = sorted(range(len(clips)), key=lambda index: -len(clips[index]))
        results: dict[int, T] = {}
        while waiting:
            longest = len(clips[waiting[0]])
            fitting = waiting[: max(1, self.batch_samples // longest)]
            batch = [index for index in fitting if len(clips[index]) >= self._least_filled * longest]
            try:
                with torch.no_grad():
                    results.update(zip(batch, map(reduce, batch, self._states([clips[index] for index in batch]))))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.batch_samples = len(batch) // 2 * longest
            else:
                del waiting[: len(batch)]
        return [results[index] for index in range(len(clips))]

    def _states(self, clips: Sequence[np.ndarray | Tensor]) -> list[Tensor]:
        batch, lengths = self.model.batch_of(clips)
        with self._products.running():
            states = self.model.lower_states(batch, lengths, max(self.layers))
        values = torch.stack([states.layers[layer] for layer in self.layers], dim=1).float()
        return [row[:, :frames] for row, frames in zip(values, states.frames.tolist())]

"""Compute a model's hidden states for audio of any length, in overlapping windows."""

import functools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from mert_plugin.config.model import LONGEST_WINDOW_SECONDS, OVERLAP_SECONDS, WINDOW_SECONDS
from mert_plugin.core.errors import UserError
from mert_plugin.core.processes import usable_cores
from mert_plugin.dsp.decoding import DecodeError, Window, Windowing
from mert_plugin.encoders.audio_encoder import AudioEncoder, Extractor
from mert_plugin.encoders.checkpoints.format import weights_identity
from mert_plugin.encoders.external import ExternalEncoder
from mert_plugin.inference.tracks import (
    Blocks,
    Joined,
    Mean,
    Means,
    ResultBuilder,
    WindowOutput,
    in_order,
    through_model,
)

T = TypeVar("T")
Reduce = Callable[[Tensor], Tensor]

_BATCHES_SORTED = 4  # how many batches' windows are sorted by length together


def every_frame(states: Tensor) -> Tensor:
    return states


def summed(states: Tensor) -> Tensor:
    return states.sum(dim=1)


class Embedder:
    def __init__(
        self,
        model: AudioEncoder,
        layers: Sequence[int] | None = None,
        window_seconds: float = WINDOW_SECONDS,
        overlap_seconds: float = OVERLAP_SECONDS,
        reduce: Reduce = every_frame,
        pool_seconds: float | None = None,
    ) -> None:
        """Layer 0 is the first layer's input, and negative layers count from the last.

        `reduce` says what to keep of a window's states [layers, frames, width], and runs on the model's device.
        """
        depth, framing = model.depth, model.framing
        self.model, self.layers = model, list(range(depth + 1) if layers is None else layers)
        if any(not -depth - 1 <= layer <= depth for layer in self.layers):
            raise UserError(f"This model has layers 0 to {depth}. Choose --layers among them.")
        if not 0 <= overlap_seconds <= window_seconds - 0.1 or window_seconds > LONGEST_WINDOW_SECONDS:
            raise UserError(f"--window must be longer than --overlap, and at most {LONGEST_WINDOW_SECONDS} seconds.")
        if pool_seconds is not None and (reduce is summed or not model.gives_frames):
            raise UserError("--pool-seconds needs frames, which neither --pool nor a model of whole clips leaves.")
        if pool_seconds is not None and not 1 <= pool_seconds * framing.rate_hz < math.inf:
            raise UserError(f"--pool-seconds must be at least this model's frame, {1 / framing.rate_hz:.3g} seconds.")
        self.reduce, self._pooled_frames = reduce, pool_seconds and pool_seconds * framing.rate_hz
        per_second = framing.rate_hz if model.gives_frames else model.sample_rate
        frames = max(1, round(window_seconds * per_second))
        margin = min(int(overlap_seconds * per_second / 2), (frames - 1) // 2)
        self.windowing = Windowing(
            model.sample_rate, framing.hop_samples, framing.window_samples, model.gives_frames, frames, margin
        )

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Everything but the audio that the embeddings depend on, keyed by the names used in messages."""
        model = self.model
        weights = model.identity if isinstance(model, ExternalEncoder) else weights_identity(model.state_dict())
        return {
            "model or checkpoint": [weights, model.sample_rate, model.normalize],
            "choice of --layers": [layer % (model.depth + 1) for layer in self.layers],
            "--window": self.windowing.frames,
            "--overlap": self.windowing.margin,
        }

    @functools.cached_property
    def _extractor(self) -> Extractor:
        return Extractor(self.model, self.layers)

    @property
    def wanted_samples(self) -> int:
        """How much audio to give `pieces` at once. Whole frames take so much memory that it is then one batch."""
        return self._extractor.batch_samples * (1 if self.reduce is every_frame else _BATCHES_SORTED)

    def pieces(self, windows: Sequence[Window]) -> list[WindowOutput]:
        def piece(index: int, states: Tensor) -> WindowOutput:
            kept = states[:, windows[index].kept]
            if self.model.precision == "fp16" and not kept.isfinite().all():
                raise UserError("This model's states overflow in fp16. Use the precision bf16 or fp32.")
            return WindowOutput(self.reduce(kept).cpu().numpy(), kept.shape[1])

        return self._extractor.encode([window.samples for window in windows], piece)

    def each(
        self, tracks: Sequence[Callable[[], Blocks]], new_result: Callable[[], ResultBuilder[T]]
    ) -> Generator[T | DecodeError, None, None]:
        """Yield each track's result, or its error, in order. A track is a function that starts reading it."""

        def windows(index: int, result: ResultBuilder[T]) -> Iterator[Window]:
            return self.windowing.cut(result.listen(tracks[index]()))

        results = through_model(len(tracks), windows, self.windowing, lambda: self, new_result, usable_cores())
        with closing(results):
            yield from in_order((n, each if isinstance(each, DecodeError) else each.finish()) for n, each in results)

    def arrays(self, tracks: Sequence[Callable[[], Blocks]]) -> Generator[np.ndarray | DecodeError, None, None]:
        """Yield what `mert embed` writes for each track, in float32."""
        if self._pooled_frames:
            return self.each(tracks, functools.partial(Means, self._pooled_frames))
        return self.each(tracks, Mean if self.reduce is summed else Joined)

    def array(self, blocks: Blocks) -> np.ndarray:
        (result,) = self.arrays([lambda: blocks])
        if isinstance(result, DecodeError):
            raise result
        return result

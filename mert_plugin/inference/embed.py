"""Compute a model's hidden states for audio of any length, in overlapping windows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mert_plugin.audio.decode import Damage, decode
from mert_plugin.audio.windowing import Window, Windowing
from mert_plugin.checkpoints.weights import weights_identity
from mert_plugin.config.windows import LONGEST_WINDOW_SECONDS, OVERLAP_SECONDS, WINDOW_SECONDS
from mert_plugin.encoders.audio_encoder import AudioEncoder
from mert_plugin.encoders.external import ExternalEncoder
from mert_plugin.errors import UserError


class Embedder:
    def __init__(
        self,
        model: AudioEncoder,
        layers: Sequence[int] | None = None,
        window_seconds: float = WINDOW_SECONDS,
        overlap_seconds: float = OVERLAP_SECONDS,
    ) -> None:
        """Layer 0 is the Transformer's input; negative layers count from the last."""
        depth, framing = model.depth, model.framing
        self.model, self.layers = model, list(range(depth + 1) if layers is None else layers)
        if any(not -depth - 1 <= layer <= depth for layer in self.layers):
            raise UserError(f"This model has layers 0 to {depth}. Choose --layers among them.")
        if not 0 <= overlap_seconds <= window_seconds - 0.1 or window_seconds > LONGEST_WINDOW_SECONDS:
            raise UserError(f"--window must be longer than --overlap, and at most {LONGEST_WINDOW_SECONDS} seconds.")
        per_second = framing.rate_hz if model.gives_frames else model.sample_rate
        frames = max(1, round(window_seconds * per_second))
        margin = min(int(overlap_seconds * per_second / 2), (frames - 1) // 2)
        self.windowing = Windowing(
            model.sample_rate, framing.hop_samples, framing.window_samples, model.gives_frames, frames, margin
        )

    @property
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

    def states(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield consecutive pieces [layers, frames, width], each taken from the middle of one window."""
        return map(self._encoded, self.windowing.cut(blocks))

    @torch.no_grad()
    def _encoded(self, window: Window) -> np.ndarray:
        states = self.model(torch.from_numpy(window.samples)).layers
        return torch.stack([states[layer][0, window.kept] for layer in self.layers]).float().cpu().numpy()

    def mean(self, blocks: Iterator[np.ndarray]) -> np.ndarray:
        """Return the hidden states averaged over time, [layers, width]."""
        total, frames = np.zeros((len(self.layers), self.model.width)), 0
        for piece in self.states(blocks):
            total, frames = total + piece.sum(axis=1, dtype=np.float64), frames + piece.shape[1]
        return (total / frames).astype(np.float32)

    def pooled(self, audio: Path, damage: Damage | None = None) -> np.ndarray:
        """Return a file's hidden states averaged over time, [layers, width]."""
        return decode(audio, self.model.sample_rate, self.mean, damage)

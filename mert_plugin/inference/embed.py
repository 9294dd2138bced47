"""Compute a model's hidden states for audio of any length, in overlapping windows."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mert_plugin.audio.decode import Damage, DecodeError, decode, windows
from mert_plugin.checkpoints.weights import weights_identity
from mert_plugin.encoders.audio_encoder import AudioEncoder
from mert_plugin.encoders.external import ExternalEncoder
from mert_plugin.encoders.loading import WINDOW_SECONDS
from mert_plugin.errors import UserError
from mert_plugin.storage.writes import whole_file

OVERLAP_SECONDS = 2.0
LONGEST_WINDOW_SECONDS = 120


class Embedder:
    def __init__(
        self,
        model: AudioEncoder,
        layers: Sequence[int] | None = None,
        window_seconds: float = WINDOW_SECONDS,
        overlap_seconds: float = OVERLAP_SECONDS,
    ) -> None:
        """Layer 0 is the Transformer's input; negative layers count from the last."""
        depth = model.depth
        self.model, self.layers = model, list(range(depth + 1) if layers is None else layers)
        if any(not -depth - 1 <= layer <= depth for layer in self.layers):
            raise UserError(f"This model has layers 0 to {depth}. Choose --layers among them.")
        if not 0 <= overlap_seconds <= window_seconds - 0.1 or window_seconds > LONGEST_WINDOW_SECONDS:
            raise UserError(f"--window must be longer than --overlap, and at most {LONGEST_WINDOW_SECONDS} seconds.")
        # The window and its margins are counted in frames, or in samples if the model gives one vector for a clip.
        per_second = model.framing.rate_hz if model.gives_frames else model.sample_rate
        self._frames = max(1, round(window_seconds * per_second))
        self._margin = min(int(overlap_seconds * per_second / 2), (self._frames - 1) // 2)

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the audio that the embeddings depend on, keyed by the names used in messages."""
        model = self.model
        weights = model.identity if isinstance(model, ExternalEncoder) else weights_identity(model.state_dict())
        return {
            "model or checkpoint": [weights, model.sample_rate, model.normalize],
            "choice of --layers": [layer % (model.depth + 1) for layer in self.layers],
            "--window": self._frames,
            "--overlap": self._margin,
        }

    def states(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield consecutive pieces [layers, frames, width], each taken from the middle of one window."""
        if not self.model.gives_frames:
            yield from self._vectors(blocks)
            return
        hop, reach = self.model.framing.hop_samples, self.model.framing.window_samples
        size, step = (self._frames - 1) * hop + reach, (self._frames - 2 * self._margin) * hop
        for index, (window, is_last) in enumerate(windows(blocks, size, step)):
            if len(window) < reach:
                if index:
                    return
                raise DecodeError(f"too short: one frame needs {reach} samples")
            kept = slice(self._margin if index else 0, None if is_last else self._frames - self._margin)
            yield self._encoded(window, kept)

    def _vectors(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield one frame for each window. The last window starts early enough to be as long as the others."""
        step, before = self._frames - 2 * self._margin, np.zeros(0, np.float32)
        for window, _ in windows(blocks, self._frames, step):
            yield self._encoded(np.concatenate([before, window])[-self._frames :], slice(None))
            before = window[:step].copy()

    @torch.no_grad()
    def _encoded(self, window: np.ndarray, kept: slice) -> np.ndarray:
        states = self.model(torch.from_numpy(window)).layers
        return torch.stack([states[layer][0, kept] for layer in self.layers]).float().cpu().numpy()

    def pooled(self, audio: Path, damage: Damage | None = None) -> np.ndarray:
        """Return the file's hidden states averaged over time, [layers, width]."""

        def mean(blocks: Iterator[np.ndarray]) -> np.ndarray:
            total, frames = np.zeros(()), 0
            for piece in self.states(blocks):
                total, frames = total + piece.sum(axis=1, dtype=np.float64), frames + piece.shape[1]
            return (total / frames).astype(np.float32)

        return decode(audio, self.model.sample_rate, mean, damage)

    def write(self, audio: Path, out: Path, pool: bool) -> Damage:
        """Write a float32 .npy file: [layers, frames, width], or [layers, width] with `pool`."""
        out.parent.mkdir(parents=True, exist_ok=True)
        damage = Damage()
        if pool:
            with whole_file(out, sync=False) as file:
                np.save(file, self.pooled(audio, damage))
        else:
            decode(audio, self.model.sample_rate, lambda blocks: self._write_frames(blocks, out), damage)
        return damage

    def _write_frames(self, blocks: Iterator[np.ndarray], out: Path) -> None:
        """Write all frames. Their number is known only at the end, so each layer is buffered in a temporary file."""
        with ExitStack() as stack:
            spools, frames = [stack.enter_context(tempfile.TemporaryFile(dir=out.parent)) for _ in self.layers], 0
            for piece in self.states(blocks):
                frames += piece.shape[1]
                for spool, layer in zip(spools, piece):
                    spool.write(layer.astype("<f4").tobytes())
            shape = (len(self.layers), frames, self.model.width)
            with whole_file(out, sync=False) as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
                for spool in spools:
                    spool.seek(0)
                    shutil.copyfileobj(spool, file)

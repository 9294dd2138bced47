"""Encoders for MARBLE and X-ARES. `hear` has the HEAR API."""

import functools
import os

import numpy as np
import torch
from torch import Tensor, nn

from mert_plugin.config.model import WINDOW_SECONDS
from mert_plugin.core.errors import UserError
from mert_plugin.encoders.loading import load_encoder

CHECKPOINT_VARIABLE = "MERT_CHECKPOINT"  # for a harness that gives the class no arguments


class _Encoder(nn.Module):
    def __init__(self, checkpoint: str | None = None) -> None:
        super().__init__()
        if not (checkpoint := checkpoint or os.environ.get(CHECKPOINT_VARIABLE)):
            raise UserError(f"Give a checkpoint, or name one in the variable {CHECKPOINT_VARIABLE}.")
        self.model = load_encoder(checkpoint)
        self.sampling_rate, self.output_dim = self.model.sample_rate, self.model.width
        self.hop_size_in_ms = 1000 / self.model.framing.rate_hz if self.model.gives_frames else 1000 * WINDOW_SECONDS


def _is_normalised(waveform: Tensor) -> bool:
    """Tell whether any clip has zero mean and unit variance. Within full scale, only a square wave has that."""
    deviation, mean = torch.std_mean(waveform.detach().float(), dim=-1, correction=0)
    return bool(((mean.abs() < 1e-4) & ((deviation - 1).abs() < 1e-3) & (waveform.abs().amax(dim=-1) > 1)).any())


class MarbleEncoder(_Encoder):
    def __init__(self, checkpoint: str | None = None, frozen: bool = True) -> None:
        super().__init__(checkpoint)
        self.frozen = frozen
        self.requires_grad_(not frozen).train()  # Lightning trains each module in the mode in which it finds it

    def train(self, mode: bool = True) -> "MarbleEncoder":
        return super().train(mode and not self.frozen)

    def forward(self, waveform: Tensor) -> tuple[Tensor, ...]:
        """Map [batch, samples] or [batch, channels, samples] to one [batch, frames, width] for each layer."""
        if not self.model.normalize and _is_normalised(waveform):
            raise UserError(
                "This audio has been normalised to zero mean and unit variance, but the model was trained on audio "
                "that was not. Remove the feature extractor from data.init_args.audio_transforms in MARBLE's config; "
                "examples/marble_beats.yaml shows a whole config."
            )
        states = self.model(waveform.mean(dim=1) if waveform.ndim == 3 else waveform)
        return states.layers


def _joined(layers: Tensor) -> Tensor:
    return layers if len(layers) == 1 else nn.functional.layer_norm(layers, layers.shape[-1:]).mean(0, keepdim=True)


class XaresEncoder(_Encoder):
    def __init__(self, checkpoint: str | None = None, layer: int | None = None) -> None:
        """Without `layer`, the output is the mean of all layers, each layer-normalised first."""
        from mert_plugin.inference.embed import OVERLAP_SECONDS, Embedder  # MARBLE's environment lacks our decoder

        super().__init__(checkpoint)
        overlap_seconds = OVERLAP_SECONDS if self.model.gives_frames else 0  # so that vectors are a window apart
        layers, self._window_samples = None if layer is None else [layer], WINDOW_SECONDS * self.sampling_rate
        self._embedder = functools.partial(Embedder, layers=layers, overlap_seconds=overlap_seconds, reduce=_joined)
        self._layers = self._embedder(self.model).layers

    def train(self, mode: bool = True) -> "XaresEncoder":
        return super().train(False)

    @torch.no_grad()
    def forward(self, waveform: Tensor) -> Tensor:
        """Map [batch, samples] to [batch, frames, width]. Long audio runs in windows, as in `mert embed`."""
        waveform = torch.atleast_2d(waveform)
        waveform = nn.functional.pad(waveform, (0, max(0, self.model.framing.window_samples - waveform.shape[1])))
        if waveform.shape[1] <= self._window_samples:
            layers = self.model(waveform).layers
            return _joined(torch.stack([layers[layer] for layer in self._layers]))[0]
        embedder = self._embedder(self.model)
        frames = np.concatenate([embedder.array(iter([clip])) for clip in waveform.cpu().numpy()])
        return torch.from_numpy(frames).to(self.model.device)

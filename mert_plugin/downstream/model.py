"""The encoder for use outside pretraining. Needs neither fairseq nor the corpus."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.checkpoints.sources import read_source
from mert_plugin.data.batches import normalised
from mert_plugin.errors import UserError, some
from mert_plugin.models.backbone import Backbone

Audio = Tensor | np.ndarray


class States(NamedTuple):
    hidden_states: tuple[Tensor, ...]  # the first layer's input, then each layer's output: [batch, frames, width]
    last_hidden_state: Tensor  # the last of those, after the closing norm of a pre-norm model
    frames: Tensor  # of each clip, [batch]; later frames are zero


class MusicEncoder(Backbone):
    def __init__(self, checkpoint: Checkpoint, trained: bool = True) -> None:
        """Without `trained`, the same network with its initial weights."""
        projects = "post_extract_proj.weight" in checkpoint.weights
        super().__init__(checkpoint.model, checkpoint.task.sample_rate, always_project=projects)
        self.normalize = checkpoint.task.normalize
        if trained:
            own = self.state_dict()
            stored = {"mask_emb": own["mask_emb"], **checkpoint.weights}  # some exports leave it out
            if wrong := [name for name in own if name not in stored or stored[name].shape != own[name].shape]:
                raise UserError(f"The weights in {checkpoint.source} do not fit its config: {some(wrong)}.")
            self.load_state_dict({name: stored[name] for name in own})
        self.eval()

    @property
    def sample_rate(self) -> int:
        return self.rate_hz

    def forward(self, waveform: Audio | Sequence[Audio], lengths: Tensor | Sequence[int] | None = None) -> States:
        """Mono audio at `sample_rate`: [samples], [batch, samples] with optional `lengths`, or a list of clips.

        Only clips of one length run together, so no clip's states depend on another's.
        """
        given = [waveform] if isinstance(waveform, Audio) and waveform.ndim == 1 else list(waveform)
        clips = [clip if isinstance(clip, Tensor) else torch.from_numpy(np.array(clip)) for clip in given]
        if lengths is not None:
            clips = [clip[: int(length)] for clip, length in zip(clips, lengths, strict=True)]
        if not clips or any(clip.ndim != 1 or len(clip) < self.options.window_samples for clip in clips):
            raise ValueError(f"Each clip must be mono, [samples], with at least {self.options.window_samples} samples.")
        if not all(clip.is_floating_point() for clip in clips):
            raise ValueError("Give floating-point samples, with full scale at 1.")
        results: dict[int, Sequence[Tensor]] = {}
        for length in {len(clip) for clip in clips}:
            members = [index for index, clip in enumerate(clips) if len(clip) == length]
            batch = torch.stack([clips[index] for index in members]).to(self.mask_emb)
            states, output = self.states(normalised(batch) if self.normalize else batch)
            results.update(zip(members, zip(*states, output)))
        by_layer = list(zip(*(results[index] for index in range(len(clips)))))
        *states, output = (pad_sequence(list(layer), batch_first=True) for layer in by_layer)
        return States(tuple(states), output, torch.tensor([len(clip) for clip in by_layer[0]]))


def encoder_of(checkpoint: Checkpoint, trained: bool = True) -> MusicEncoder:
    """Leaves the caller's random state alone, and gives the same untrained weights every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return MusicEncoder(checkpoint, trained)


def load_encoder(path: str | Path) -> MusicEncoder:
    return encoder_of(read_source(path))


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")

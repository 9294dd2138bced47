"""The encoder for use outside pretraining. Needs neither fairseq nor the corpus."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.checkpoints.sources import read_source
from mert_plugin.data.batches import normalised
from mert_plugin.encoders.backbone import Backbone, States
from mert_plugin.errors import UserError, listed

Audio = Tensor | np.ndarray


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
                raise UserError(f"The weights in {checkpoint.source} do not fit its config: {listed(wrong)}.")
            self.load_state_dict({name: stored[name] for name in own})
        self.eval()

    @property
    def sample_rate(self) -> int:
        return self.framing.sample_rate_hz

    def forward(self, waveform: Audio | Sequence[Audio], lengths: Tensor | Sequence[int] | None = None) -> States:
        """Mono audio at `sample_rate`: [samples], [batch, samples] with optional `lengths`, or a list of clips.

        All run in one padded batch, and each has the states that it has alone.
        """
        given = [waveform] if isinstance(waveform, Audio) and waveform.ndim == 1 else list(waveform)
        clips = [clip if isinstance(clip, Tensor) else torch.from_numpy(np.array(clip)) for clip in given]
        if lengths is not None:
            clips = [clip[: int(length)] for clip, length in zip(clips, lengths, strict=True)]
        shortest = self.framing.window_samples
        if not clips or any(clip.ndim != 1 or len(clip) < shortest for clip in clips):
            raise ValueError(f"Each clip must be mono, [samples], with at least {shortest} samples.")
        if not all(clip.is_floating_point() for clip in clips):
            raise ValueError("Give floating-point samples, with full scale at 1.")
        exact = torch.promote_types(self.mask_emb.dtype, torch.float32)  # half precision is too coarse for audio
        clips = [clip.to(self.mask_emb.device, exact) for clip in clips]
        batch = pad_sequence([normalised(clip) if self.normalize else clip for clip in clips], batch_first=True)
        counts = torch.tensor([len(clip) for clip in clips])
        return self.states(batch, None if (counts == batch.shape[1]).all() else counts)


def encoder_of(checkpoint: Checkpoint, trained: bool = True) -> MusicEncoder:
    """Leaves the caller's random state alone, and gives the same untrained weights every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return MusicEncoder(checkpoint, trained)


def load_encoder(path: str | Path) -> MusicEncoder:
    return encoder_of(read_source(path))


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")

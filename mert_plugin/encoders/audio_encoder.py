"""The interface through which any trained model is run: ours or other people's."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mert_plugin.checkpoints.weights import weights_identity
from mert_plugin.dsp.framing import Framing
from mert_plugin.encoders.backbone import States
from mert_plugin.encoders.precision import Products
from mert_plugin.storage.digests import digest

Audio = Tensor | np.ndarray


class AudioEncoder(nn.Module):
    """Turns audio into the hidden states of each layer."""

    framing: Framing
    width: int
    depth: int  # the number of layers; the states also include the first layer's input
    normalize = False  # whether the encoder scales each clip to zero mean and unit variance
    gives_frames = True  # if false, the states of a clip are one vector, shaped as a single frame
    precision = "fp32"  # of its matrix products

    def states(self, waveform: Tensor, lengths: Tensor | None = None) -> States:
        """Encode [batch, samples] at `sample_rate`, on `device`. Samples past `lengths` [batch] have no effect."""
        raise NotImplementedError

    def lower_states(self, waveform: Tensor, lengths: Tensor | None, depth: int) -> States:
        """Like `states`, but only the layers up to `depth` need be right. An encoder may skip the later ones."""
        return self.states(waveform, lengths)

    @property
    def sample_rate(self) -> int:
        return self.framing.sample_rate_hz

    @property
    def device(self) -> torch.device:
        return self._first_tensor().device

    @property
    def identity(self) -> str:
        """A digest that changes with the weights. It does not depend on the model's name, path or device."""
        return digest(weights_identity(self.state_dict()), self.sample_rate, self.normalize)

    def _first_tensor(self) -> Tensor:
        return next(itertools.chain(self.parameters(), self.buffers()))

    def forward(self, waveform: Audio | Sequence[Audio], lengths: Tensor | Sequence[int] | None = None) -> States:
        """Encode mono audio at `sample_rate`: [samples], [batch, samples] with optional `lengths`, or a list of clips.

        Each clip gets the same states in a batch as it gets alone.
        """
        if torch.compiler.is_exporting() and isinstance(waveform, Tensor):  # a list of clips would fix the batch size
            counts = None if lengths is None else torch.as_tensor(lengths)
            return self.states(torch.atleast_2d(waveform).to(self._audio_dtype), counts)
        batch = self.batch_of(waveform, lengths)
        if self.precision == "fp32":
            return self.states(*batch)
        with Products(self, self.device, self.precision).running():
            states = self.states(*batch)
        return States(tuple(each.float() for each in states.hidden_states), states[1].float(), states.frames)

    @property
    def _audio_dtype(self) -> torch.dtype:
        return torch.promote_types(self._first_tensor().dtype, torch.float32)  # half precision is too coarse for audio

    def batch_of(
        self, waveform: Audio | Sequence[Audio], lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Check the arguments of `forward`, and turn them into those of `states`."""
        given = [waveform] if isinstance(waveform, Audio) and waveform.ndim == 1 else list(waveform)
        clips = [clip if isinstance(clip, Tensor) else torch.from_numpy(np.array(clip)) for clip in given]
        if lengths is not None:
            clips = [clip[: int(length)] for clip, length in zip(clips, lengths, strict=True)]
        shortest = self.framing.window_samples
        if not clips or any(clip.ndim != 1 or len(clip) < shortest for clip in clips):
            raise ValueError(f"Each clip must be mono, [samples], with at least {shortest} samples.")
        if not all(clip.is_floating_point() for clip in clips):
            raise ValueError("Give floating-point samples, with full scale at 1.")
        place = self.device, self._audio_dtype
        batch = pad_sequence([clip.to(*place) for clip in clips], batch_first=True)
        counts = torch.tensor([len(clip) for clip in clips])
        return batch, None if (counts == batch.shape[1]).all() else counts

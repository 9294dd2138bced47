"""Other people's models, which can be run but not trained or exported: transformers, ONNX, or a user's own loader."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mert_plugin.config.checkpoint_folder import MODEL_PREFIX
from mert_plugin.core.errors import UserError, suggestion
from mert_plugin.dsp.framing import Framing
from mert_plugin.encoders.audio_encoder import AudioEncoder
from mert_plugin.encoders.family import States
from mert_plugin.encoders.layers import attention_kernels

# What all of other people's models share: batches without padding, and audio longer than the model takes.

CPU_BATCH_SECONDS, GPU_BATCH_SECONDS = 60, 960  # the most audio in one call of a model that pads to a fixed length
_SPARE_FRAMES = 2  # that a model may give past a clip's end; more mean that its stated hop is wrong


def clip_framing(sample_rate_hz: int) -> Framing:
    """Return the framing of a model that gives one vector for a clip: its second frame is never reached."""
    return Framing(sample_rate_hz, hop_samples=2**40, window_samples=1)


class ExternalEncoder(AudioEncoder):
    """A subclass implements `encode`. It never sees padding, so a model needs no attention mask to be right."""

    source = ""  # the MODEL that was loaded: an absolute path, a hub name or a prefixed name
    padded_samples = 0  # the length up to which `encode` may pad a short clip

    def __init__(self, framing: Framing, width: int, depth: int = 0, longest_samples: int | None = None) -> None:
        """Audio longer than `longest_samples` is encoded in pieces, whose frames are joined or vectors averaged."""
        super().__init__()
        self.gives_frames = framing != clip_framing(framing.sample_rate_hz)
        if self.gives_frames and framing.window_samples < framing.hop_samples:
            # One frame for each whole hop, centred where it was. A frame at the clip's very end is then left out.
            lead = framing.lead_samples + framing.hop_samples - framing.window_samples
            framing = Framing(framing.sample_rate_hz, framing.hop_samples, framing.hop_samples, lead)
        self.framing, self.width, self.depth, self.longest_samples = framing, width, depth, longest_samples
        self.register_buffer("_placement", torch.zeros(()), persistent=False)  # a model may have no tensors of torch

    def encode(self, waveform: Tensor) -> Sequence[Tensor]:
        """Encode clips of one length, [batch, samples], as `depth + 1` layers of [batch, frames, width].

        The last layer is the model's output. The frames of padding, past `framing.frames(samples)`, are dropped.
        """
        raise NotImplementedError

    def untrained(self) -> "ExternalEncoder | None":
        """Return the same network with random weights, as a baseline, if it can be built."""
        return None

    def states(self, waveform: Tensor, lengths: Tensor | None = None) -> States:
        if lengths is None and torch.compiler.is_exporting():  # grouping the clips would fix the batch size
            stacked = self._in_pieces(waveform)
            return States(stacked.unbind(), stacked[-1], torch.full(stacked.shape[1:2], stacked.shape[2]))
        counts = [waveform.shape[1]] * len(waveform) if lengths is None else lengths.tolist()
        rows_of = defaultdict(list)
        for row, samples in enumerate(counts):
            rows_of[samples].append(row)
        most = self.framing.frames(waveform.shape[1])
        groups, order = [], []
        for samples, rows in rows_of.items():
            for first in range(0, len(rows), size := self._batch_clips(len(rows))):
                order += (some := rows[first : first + size])
                layers = self._in_pieces(waveform[some, :samples])
                groups.append(F.pad(layers, (0, 0, 0, most - layers.shape[2])))
        stacked = groups[0] if len(groups) == 1 else torch.cat(groups, dim=1)[:, torch.tensor(order).argsort()]
        return States(stacked.unbind(), stacked[-1], self.framing.frames(torch.tensor(counts)))

    def _batch_clips(self, clips: int) -> int:
        if self.longest_samples is None:
            return clips
        seconds = CPU_BATCH_SECONDS if self.device.type == "cpu" else GPU_BATCH_SECONDS
        return max(1, seconds * self.sample_rate // self.longest_samples)

    def _in_pieces(self, waveform: Tensor) -> Tensor:
        """Encode clips of one length, however long, as [layers, batch, frames, width]."""
        samples, longest, framing = waveform.shape[1], self.longest_samples, self.framing
        if longest is None or samples <= longest:
            return self._checked(waveform)
        if not self.gives_frames:
            pieces = waveform.tensor_split(-(-samples // longest), dim=1)
            return torch.stack([self._checked(piece) for piece in pieces]).mean(dim=0)
        starts = range(0, samples - framing.window_samples + 1, framing.frames(longest) * framing.hop_samples)
        return torch.cat([self._checked(waveform[:, start : start + longest]) for start in starts], dim=2)

    def _checked(self, waveform: Tensor) -> Tensor:
        with attention_kernels():
            frames, layers = self.framing.frames(waveform.shape[1]), self.encode(waveform)
        padded = self.framing.frames(max(waveform.shape[1], self.longest_samples or self.padded_samples))
        most = padded + _SPARE_FRAMES if self.gives_frames else 1
        kept = [layer[:, :frames] for layer in layers if layer.ndim == 3 and layer.shape[1] <= most]
        if [layer.shape for layer in kept] != [(waveform.shape[0], frames, self.width)] * (self.depth + 1):
            raise UserError(
                f"For audio of shape {list(waveform.shape)}, {self.source or type(self).__name__} should give "
                f"{self.depth + 1} layers of shape [{len(waveform)}, {frames}, {self.width}], but gave "
                f"{[list(layer.shape) for layer in layers]}. Check its framing, width and depth."
            )
        return torch.stack(kept)


# Loaders that a user_dir registers for models of other libraries. `PREFIX:NAME` names such a model.

Loader = TypeVar("Loader", bound=Callable[[str], ExternalEncoder])

_LOADERS: dict[str, Callable[[str], ExternalEncoder]] = {}


def register_loader(prefix: str) -> Callable[[Loader], Loader]:
    """Offer models as `prefix:NAME`. The decorated class or function gets NAME and returns an `ExternalEncoder`."""

    def register(loader: Loader) -> Loader:
        if not re.fullmatch(MODEL_PREFIX, prefix):
            raise UserError(f"A loader's prefix is two or more lower-case letters, digits or _, not {prefix!r}.")
        if _LOADERS.setdefault(prefix, loader) is not loader:
            raise UserError(f"There is a loader for {prefix}: already. Choose another prefix.")
        return loader

    return register


def load_registered(source: str) -> ExternalEncoder:
    prefix, _, name = source.partition(":")
    if prefix not in _LOADERS:
        raise UserError(
            f"{source} is not a local path, and no loader is registered for the prefix {prefix}."
            f"{suggestion(prefix, _LOADERS)} Name the folder that registers it in --user-dir or common.user_dir; "
            "in Python, import it first."
        )
    encoder = _LOADERS[prefix](name)
    if not isinstance(encoder, ExternalEncoder):
        raise UserError(f"The loader for {prefix}: must return an ExternalEncoder, not a {type(encoder).__name__}.")
    if not encoder.state_dict() and type(encoder).identity is AudioEncoder.identity:
        raise UserError(
            f"{source} has no weights that torch can see, so cached features could be mistaken for another model's. "
            f"Give {type(encoder).__name__} an `identity` property that returns a digest of its weights."
        )
    return encoder

"""A batch: all that the step is given."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mert_plugin.dsp.augmentation import add_excerpts, at_level, filtered, transposed
from mert_plugin.dsp.framing import within

Allocate = Callable[[Any, Any], np.ndarray]  # as `np.empty(shape, dtype)`


def normalised(waveform: Tensor, is_present: Tensor | None = None) -> Tensor:
    """Each clip of [..., samples] with zero mean and unit variance, over the samples that are present."""
    if is_present is None:
        return F.layer_norm(waveform, waveform.shape[-1:])
    counts = is_present.sum(dim=-1, keepdim=True)
    centred = torch.where(is_present, waveform - waveform.sum(dim=-1, keepdim=True) / counts, 0)
    return centred * torch.rsqrt(centred.square().sum(dim=-1, keepdim=True) / counts + 1e-5)


class RawAudio(NamedTuple):
    """A batch's audio as it was read, with the draws that turn it into the model's input on the training device."""

    audio: Tensor  # int16 or float32: [clips, samples], or flat if it is to be transposed
    transposition: Tensor | None = None  # [2, clips]: where each clip starts in `audio`, and its step
    longest_step: int = 0
    lengths: Tensor | None = None  # of each clip after that, if some end early
    normalize: bool = False
    excerpts: Tensor | None = None  # for mixup
    excerpt_volume: float = 1.0
    heard: Tensor | None = None  # the encoder's input, where a task's `augment` has made it already
    level_db: float | None = None  # to which each clean crop is scaled
    gains: Tensor | None = None  # of the encoder's input: [clips, 1], or [clips, bins] for a filter
    coding_steps: Tensor | None = None  # [clips], for lossy coding

    def map(self, function: Callable[[Tensor], Tensor]) -> "RawAudio":
        return RawAudio._make(function(value) if isinstance(value, Tensor) else value for value in self)

    def render(self, samples: int) -> tuple[Tensor, Tensor]:
        """The clean audio and the encoder's input, float32 [clips, samples]. Neither shares the loader's memory."""
        source = self.audio
        if self.transposition is not None:
            source = transposed(source, self.transposition[0], self.transposition[1], samples, self.longest_step)
        source = source * (2.0**-15 if self.audio.dtype == torch.int16 else 1.0)
        is_present = None if self.lengths is None else within(self.lengths, samples)
        if is_present is not None:
            source = torch.where(is_present, source, 0)
        if self.normalize:
            source = normalised(source, is_present)
        elif self.level_db is not None:
            source = at_level(source, self.level_db, self.lengths)
        if self.excerpts is None and self.gains is None:
            return source, source if self.heard is None else self.heard.clone()
        heard = source if self.excerpts is None else add_excerpts(source, self.excerpts, self.excerpt_volume)
        if self.gains is not None:
            heard = heard * self.gains if self.gains.shape[1] == 1 else filtered(heard, self.gains, self.coding_steps)
        return source, heard if is_present is None else torch.where(is_present, heard, 0)


class FrameSelection(NamedTuple):
    """Some frames of a batch, such as the masked ones."""

    places: Tensor  # indices into the flattened [clips × frames]
    weights: Tensor  # 1 for each place, or 0 where it only pads the selection to a static size
    counts: Tensor  # the selected frames of each clip, [clips]
    is_uniform: bool = False  # no padding, and equal counts: a plain mean then serves for every clip

    @classmethod
    def of(cls, is_selected: np.ndarray, size: int = 0) -> "FrameSelection":
        """Select the frames that are true in [clips, frames], and pad the selection to at least `size` places."""
        places = np.flatnonzero(is_selected)
        padded = np.concatenate([places, np.arange(max(0, size - len(places)))])
        weights = (np.arange(len(padded)) < len(places)).astype(np.float32)
        counts = is_selected.sum(axis=1, dtype=np.float32)
        return cls(torch.from_numpy(padded), torch.from_numpy(weights), torch.from_numpy(counts))


class Mask(NamedTuple):
    is_masked: Tensor  # [clips, frames]
    masked: FrameSelection
    unmasked: FrameSelection
    frames: Tensor | None = None  # the length of each clip in frames; None if no clip is padded

    @classmethod
    def of(cls, is_masked: np.ndarray) -> "Mask":
        """Build the mask of clips of one length that have equally many masked frames, as in HuBERT."""
        masked, unmasked = (FrameSelection.of(flags)._replace(is_uniform=True) for flags in (is_masked, ~is_masked))
        return cls(torch.from_numpy(is_masked), masked, unmasked)

    @classmethod
    def of_each(cls, is_masked: np.ndarray, frames: Sequence[int]) -> "Mask":
        """Build the mask of clips that differ in their masked frames, and perhaps in their number of `frames`."""
        present = np.arange(is_masked.shape[1]) < np.array(frames)[:, None]
        selections = FrameSelection.of(is_masked), FrameSelection.of(~is_masked & present)
        return cls(torch.from_numpy(is_masked), *selections, None if present.all() else torch.tensor(frames))


class Clips(NamedTuple):
    """Where each clip of a batch comes from, and whether it counts. Each field is [clips]."""

    rows: Tensor  # in the split; a mixture numbers its corpora's rows one after the other
    starts: Tensor  # the first sample of the crop, within its clip
    weights: Tensor  # 1, or 0 for a copy that only pads a pass to a static size
    tracks: Tensor  # equal for the clips of one track, where a head asks for pairs; else the rows
    semitones: Tensor  # by which the crop is transposed

    @classmethod
    def of(cls, rows: Sequence[int], starts: Sequence[int]) -> "Clips":
        """Describe clips of different tracks, at their own pitch."""
        return cls(
            torch.tensor(rows), torch.tensor(starts), torch.ones(len(rows)), torch.tensor(rows), torch.zeros(len(rows))
        )


# The layers that LayerDrop skips in a pass, in one of three forms:
# - a tuple of the layers that all clips skip;
# - a mapping from each layer that some clips skip to the others, on which it runs even if there are none;
# - for a captured step, flags [layers, clips, 1, 1]: every layer runs, and the skipped results are discarded.
Dropped = tuple[int, ...] | Mapping[int, Tensor] | Tensor


class UpdateChoices(NamedTuple):
    """The draws of one update. Each micro-batch has its own `dropped_layers`, and all share the rest."""

    dropped_layers: Dropped = ()
    label_sets: tuple[int, ...] | None = None  # None: all


@dataclass(frozen=True)
class Batch:
    """The input of one step. From the loader, its audio is still in `raw`, and `source` and `heard` are only shapes."""

    source: Tensor  # [clips, samples]: the clean audio, from which targets are computed
    heard: Tensor  # the same after mixup and augmentation: the encoder's input in training
    clips: Clips
    labels: Tensor | None = None  # embedding rows of the label sets from files, [sets, clips, labels]
    mask: Mask | None = None  # None in fine-tuning; a pretraining model then draws one
    lengths: Tensor | None = None  # of each clip in samples, if they differ; both waveforms are zero after it
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # your own tensors, each [clips, ...]
    choices: UpdateChoices = field(default_factory=UpdateChoices)
    # For the host alone:
    raw: RawAudio | None = None
    names: tuple[str, ...] = ()
    epoch: int = 1
    failures: tuple[str, ...] = ()  # of clips that were replaced
    filler: bool = False  # keeps a rank in step at the end of an epoch, and counts for nothing

    @classmethod
    def of(cls, waveform: Tensor, **fields: Any) -> "Batch":
        """Build a batch of audio [clips, samples] that comes from no corpus."""
        clips = Clips.of(range(len(waveform)), [0] * len(waveform))
        return cls(**{"source": waveform, "heard": waveform, "clips": clips, **fields})

    @property
    def clip_samples(self) -> np.ndarray:
        """The length of each clip in samples. The batch must be on the host."""
        return np.full(len(self.source), self.source.shape[1]) if self.lengths is None else self.lengths.numpy()

    def replace(self, **changes: Any) -> "Batch":
        return dataclasses.replace(self, **changes)

    def rendered(self, upload: Callable[[RawAudio], RawAudio] = lambda raw: raw) -> "Batch":
        """Return the batch with its audio as floats, transposed and mixed on the device to which `upload` moves it."""
        if self.raw is None:
            return self
        source, heard = upload(self.raw).render(self.source.shape[1])
        return self.replace(source=source, heard=heard, raw=None)

    def as_raw(self, allocate: Allocate) -> "Batch":
        """Return a rendered batch in the form that the loader sends, with its audio in memory from `allocate`."""
        both, shape = torch.from_numpy(allocate((2, *self.source.shape), np.float32)), self.source.to("meta")
        both[0], both[1] = self.source, self.heard
        return self.replace(source=shape, heard=shape, raw=RawAudio(both[0], heard=both[1]))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with `function` applied to each tensor."""
        source = function(self.source)  # once, where it is also what is heard
        fields = vars(self).items()
        return self.replace(**{name: source if v is self.source else _mapped(function, v) for name, v in fields})

    def to(self, device: torch.device | str) -> "Batch":
        return self.map(lambda tensor: tensor.to(device))


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _mapped(function, item) for name, item in value.items()}
    if isinstance(value, Mask | FrameSelection | Clips | UpdateChoices):
        return type(value)(*(_mapped(function, item) for item in value))
    return function(value) if isinstance(value, Tensor) else value

"""How an encoder's frames align with its audio samples."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

Count = TypeVar("Count", int, Tensor)


@dataclass(frozen=True)
class Framing:
    sample_rate_hz: int
    hop_samples: int
    window_samples: int  # the samples that the first frame needs
    lead_samples: int = 0  # silence before the clip that the first frame's window covers

    @property
    def rate_hz(self) -> float:
        """The frame rate."""
        return self.sample_rate_hz / self.hop_samples

    @property
    def first_middle(self) -> float:
        """The position of the first frame's centre, in samples."""
        return (self.window_samples - self.lead_samples) / 2

    def frames(self, samples: Count) -> Count:
        return (samples - self.window_samples) // self.hop_samples + 1


def within(counts: Tensor, size: int) -> Tensor:
    """Turn lengths [batch] into a mask [batch, size] that is true at the first `counts` positions of each row."""
    return torch.arange(size, device=counts.device) < counts[:, None]


def first_frames(x: Tensor, count: int) -> Tensor:
    """Return `x[:, :count]`. torch.export cannot prove that such a slice fits at every length, so it gets an index."""
    if torch.compiler.is_exporting():
        return x.index_select(1, torch.arange(count, device=x.device))
    return x[:, :count]


def silenced(waveform: Tensor, is_masked: Tensor, framing: Framing) -> Tensor:
    """Zero each sample of `waveform` [batch, samples] whose nearest frame `is_masked` [batch, frames]."""
    hop, samples = framing.hop_samples, waveform.shape[1]
    first, skipped = divmod(hop // 2 - int(framing.first_middle), hop)  # the frame nearest to sample 0, and its part
    nearest = torch.arange(first, first + samples // hop + 2, device=waveform.device).clamp(0, is_masked.shape[1] - 1)
    flags = is_masked.index_select(1, nearest)[..., None].expand(-1, -1, hop).flatten(1)
    return torch.where(flags[:, skipped : skipped + samples], 0, waveform)

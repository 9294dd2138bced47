"""How an encoder's frames lie over its audio."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

Count = TypeVar("Count", int, Tensor)


@dataclass(frozen=True)
class Framing:
    sample_rate_hz: int
    hop_samples: int
    window_samples: int  # that the first frame needs

    @property
    def rate_hz(self) -> float:
        """Frames a second."""
        return self.sample_rate_hz / self.hop_samples

    def frames(self, samples: Count) -> Count:
        return (samples - self.window_samples) // self.hop_samples + 1


def within(counts: Tensor, size: int) -> Tensor:
    """[batch] to [batch, size]: true at the first `counts` places of each row."""
    return torch.arange(size, device=counts.device) < counts[:, None]

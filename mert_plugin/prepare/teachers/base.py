"""What a teacher is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mert_plugin.config.options import HOP_SAMPLES, SAMPLE_RATE_HZ

LABEL_RATE_HZ = SAMPLE_RATE_HZ // HOP_SAMPLES

# Gives a number of training clips, and then those clips, each [samples].
Examples = Callable[[], tuple[int, Iterator[Tensor]]]


class Teacher(ABC):
    """Turns 24 kHz audio into one code for each label set and each 320 samples."""

    name: ClassVar[str]
    codebooks: dict[str, int]  # the name of each label set, and its number of codes
    identity: str  # changes whenever the codes would
    batch_clips = 1

    @abstractmethod
    def __init__(self, folder: Path, examples: Examples, model: str | None, device: torch.device) -> None:
        """Load what is saved in `folder`; if nothing is, fit on `examples` or fetch `model`, and save it there."""

    @abstractmethod
    def encode(self, waveforms: Tensor) -> np.ndarray:
        """[clips, samples] to codes [clips, sets, ceil(samples / 320)]."""


def label_count(samples: int) -> int:
    return -(-samples // HOP_SAMPLES)

"""A teacher: each hop's level, in steps of 2 dB."""

import torch.nn.functional as F
from torch import Tensor

from mert_plugin.teachers import register_teacher
from mert_plugin.teachers.base import Setup, Teacher


@register_teacher("level")
class LevelTeacher(Teacher):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.codebooks = {"level_db": 32}
        self.identity = "32 steps of 2 dB"  # change it whenever the codes would

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        hop = self.setup.hop_samples
        power = F.pad(waveforms, (0, -waveforms.shape[1] % hop)).unflatten(1, (-1, hop)).square().mean(dim=2)
        return (-5 * (power + 1e-9).log10()).clamp(0, 31).long()[None]

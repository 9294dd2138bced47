"""What the heads of fine-tuning share."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.models.heads.base import Head, HeadSetup

GAIN = 20.0  # on a head's weights, which therefore learn that much faster than the encoder's


class TaskHead(Head):
    """It answers the question of a fine-tuning, from a learnt mix of all layers."""

    has_flat_options = True
    kinds: ClassVar[tuple[str, ...]]  # of the targets that it learns

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        assert setup.target is not None
        self.target, self.depth = setup.target, setup.family.layers  # the last layer that it reads
        self.layer_weights = nn.Parameter(torch.zeros(setup.family.layers + 1))
        if (layer := setup.model.favoured_layer) >= 0:
            self.layer_weights.detach()[layer] = math.log(9 * setup.family.layers) / GAIN

    @classmethod
    def is_enabled(cls, setup: HeadSetup) -> bool:
        return setup.target is not None and setup.target.kind in cls.kinds

    def answers(self, layers: Sequence[Tensor]) -> Tensor:
        """From the encoder's layers, each [clips, frames, width], to probabilities or numbers.

        The result is [clips, outputs], or [clips, steps, outputs] for a target that lies in time.
        """
        raise NotImplementedError

    def for_warm_start(self, offered: dict[str, Tensor], stored: Checkpoint, run: Checkpoint) -> list[str]:
        for name in self.state_dict():  # a stored head answers another question
            offered.pop(self.prefix() + name, None)
        return []

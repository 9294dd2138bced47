"""The heads that `mert probe --out` saves. They read one layer of a frozen encoder, and are never trained further."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.data.timed_labels import TIMED_KINDS, Grid
from mert_plugin.models.heads.base import HeadSetup
from mert_plugin.models.heads.tasks.base import TaskHead
from mert_plugin.models.heads.tasks.timed import TimedHead


class Probe(TaskHead):
    """One linear layer, or two with a ReLU between them. `shape` has its `layer` and its `hidden` width, or 0."""

    name = "probe"
    mean: Tensor  # of the inputs

    def __init__(self, setup: HeadSetup, shape: Mapping[str, Any], inputs: int) -> None:
        TaskHead.__init__(self, setup)
        del self.layer_weights
        self.depth, hidden, outputs = shape["layer"], shape["hidden"], len(self.target.outputs)
        self.register_buffer("mean", torch.zeros(inputs))
        self.first = nn.Linear(inputs, hidden or outputs)
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(hidden, outputs)) if hidden else nn.Identity()


class ClipProbe(Probe):
    """Its inputs are the layer's mean and deviation over time."""

    def __init__(self, setup: HeadSetup, shape: Mapping[str, Any]) -> None:
        super().__init__(setup, shape, 2 * setup.family.width)

    def answers(self, layers: Sequence[Tensor]) -> Tensor:
        mean = (frames := layers[self.depth]).mean(dim=1)
        deviation = (frames - mean[:, None]).square().mean(dim=1).sqrt()
        values = self.rest(self.first(torch.cat([mean, deviation], dim=1) - self.mean))
        if self.target.kind in ("class", "key"):
            return values.softmax(dim=1)
        return values.sigmoid() if self.target.kind == "tags" else values


class FrameProbe(Probe, TimedHead):
    """It was fitted to the mean of the frames in each step of 1 / `rate_hz`, with `context` steps on each side.

    It answers at every frame, for the step around it.
    """

    floor: Tensor  # of a beat's probability, which a probe's output seldom falls below

    def __init__(self, setup: HeadSetup, shape: Mapping[str, Any]) -> None:
        self._steps, framing = 2 * shape["context"] + 1, setup.family.framing
        super().__init__(setup, shape, self._steps * setup.family.width)
        self.grid, self._step_frames = Grid(framing, 1), max(1, round(framing.rate_hz / shape["rate_hz"]))
        self.register_buffer("floor", torch.zeros(()))

    def mixed(self, layers: Sequence[Tensor]) -> Tensor:
        """Return what each frame adds to the first layer, as part of each step: [clips, frames, steps × outputs]."""
        pairs = zip(self.mean.chunk(self._steps), self.first.weight.chunk(self._steps, dim=1))
        return torch.cat([F.linear(layers[self.depth] - mean, weight) for mean, weight in pairs], dim=2)

    def logits(self, x: Tensor, frames: Tensor | None = None) -> Tensor:
        size, places, parts = self._step_frames, torch.arange(x.shape[1], device=x.device), x.chunk(self._steps, dim=2)
        total, first = self.first.bias * size, -(self._steps * size // 2)
        for shift in range(self._steps * size):
            total = total + parts[shift // size].index_select(1, (places + first + shift).clamp(0, x.shape[1] - 1))
        return self.rest(total / size)

    def probabilities(self, logits: Tensor) -> Tensor:
        if self.target.kind != "beats":
            return logits.softmax(dim=2)
        return ((logits if isinstance(self.rest, nn.Identity) else logits.sigmoid()) - self.floor).clamp(0, 1)


def probe_head(setup: HeadSetup, shape: Mapping[str, Any]) -> Probe:
    assert setup.target is not None
    return (FrameProbe if setup.target.kind in TIMED_KINDS else ClipProbe)(setup, shape)

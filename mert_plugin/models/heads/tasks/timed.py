"""Beats and segments: dilated convolutions over time, on a learnt mix of all layers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.checkpoints.format import TARGET
from mert_plugin.config.options.criterion import CriterionOptions
from mert_plugin.data.batches import UpdateChoices
from mert_plugin.data.timed_labels import BEAT, NO_BEAT, UNLABELLED, Grid
from mert_plugin.dsp.framing import within
from mert_plugin.encoders.layers.dropout import Dropout
from mert_plugin.models.heads.base import HeadSetup, Ratios
from mert_plugin.models.heads.encoded import Encoded
from mert_plugin.models.heads.registry import register_head
from mert_plugin.models.heads.tasks.base import GAIN, TaskHead

_KERNEL, _DROPOUT = 5, 0.15
_TOLERANCE_SECONDS = 0.02  # a beat may be predicted this far from its annotation, and at least one step
_BEAT_WEIGHTS = (5.0, 10.0)  # of a beat and a downbeat, against a step without one


class TimedOutput(NamedTuple):
    loss: Tensor  # [clips]
    hits: Tensor | None = None  # for segments, the steps that are right and those that are labelled: [2, clips]


class TimedHead(TaskHead):
    can_be_captured = False
    channels: int
    reach_seconds: float  # of its convolutions, on each side

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        self.grid = Grid.of(setup.family.framing, self.target.kind)
        depth = math.ceil(math.log2(self.reach_seconds * setup.family.framing.rate_hz / (_KERNEL // 2)))
        self.entrance = nn.Linear(setup.family.width, self.channels)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(self.channels, self.channels, _KERNEL, padding=2**n * (_KERNEL // 2), dilation=2**n)
            for n in range(depth)
        )
        self.dropout = Dropout(_DROPOUT)
        self.output = nn.Linear(self.channels, self.grid.steps_per_frame * len(self.target.outputs))
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.div_(GAIN)
            for parameter in self.output.parameters():
                parameter.zero_()

    @property
    def rate_hz(self) -> float:
        """The number of steps in a second."""
        return self.grid.rate_hz

    @property
    def first_seconds(self) -> float:
        """The time of the first step."""
        return self.grid.first_seconds

    def mixed(self, layers: Sequence[Tensor]) -> Tensor:
        """Reduce the layers to [clips, frames, channels]. Each frame depends only on itself."""
        shares = (GAIN * self.layer_weights).softmax(dim=0).unbind()
        scaled = (share * F.layer_norm(layer.float(), layer.shape[-1:]) for share, layer in zip(shares, layers))
        return GAIN * self.entrance(self.dropout(sum(scaled, shares[0].new_zeros(()))))

    def logits(self, x: Tensor, frames: Tensor | None = None) -> Tensor:
        """From the result of `mixed` to [clips, steps, outputs]. Frames past a clip's `frames` have no effect."""
        for convolution in self.convolutions:
            active = self.dropout(F.gelu(F.layer_norm(x, x.shape[-1:])))
            if frames is not None:
                active = torch.where(within(frames, x.shape[1])[..., None], active, 0)
            x = x + GAIN * convolution(active.transpose(1, 2)).transpose(1, 2)
        outputs = GAIN * self.output(F.layer_norm(x, x.shape[-1:]))
        return outputs.reshape(x.shape[0], -1, len(self.target.outputs))

    def probabilities(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def answers(self, layers: Sequence[Tensor]) -> Tensor:
        return self.probabilities(self.logits(self.mixed(layers)))

    def _logits_and_labels(self, encoded: Encoded) -> tuple[Tensor, Tensor]:
        """Return the logits, and the batch's labels [clips, ..., steps] for as many steps."""
        logits, labels = self.logits(self.mixed(encoded.layers), encoded.frames), encoded.batch.extras[TARGET]
        return logits, F.pad(labels, (0, logits.shape[1] - labels.shape[-1]), value=UNLABELLED)

    def summed(
        self, output: TimedOutput, counts: Tensor, criterion: CriterionOptions
    ) -> tuple[Tensor, dict[str, Tensor]]:
        log = {} if output.hits is None else dict(zip(("right_steps", "steps"), (output.hits * counts).sum(dim=1)))
        return (output.loss * counts).sum(), log

    @property
    def metric_names(self) -> list[str]:
        return []

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        return frames * sum(parameter.numel() for parameter in self.parameters())


@register_head("beats")
class BeatHead(TimedHead):
    """Its outputs are the beat and, if the annotations have bars, the downbeat."""

    kinds, channels, reach_seconds = ("beats",), 64, 2.5

    def logits(self, x: Tensor, frames: Tensor | None = None) -> Tensor:
        return super().logits(x, frames) - 2  # most steps have no beat

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def forward(self, encoded: Encoded) -> TimedOutput:
        """A beat is scored by the highest logit near it, and the steps near it are not scored as having no beat."""
        logits, labels = self._logits_and_labels(encoded)
        logits, reach = logits.transpose(1, 2), max(1, round(_TOLERANCE_SECONDS * self.rate_hz))

        def nearby(values: Tensor) -> Tensor:
            return F.max_pool1d(values, 2 * reach + 1, 1, reach)

        is_labelled, is_beat = labels != UNLABELLED, (labels == BEAT).float()
        missed = is_beat * F.softplus(-nearby(torch.where(is_labelled, logits, -1e4)))
        invented = (labels == NO_BEAT) * (1 - nearby(is_beat)) * F.softplus(logits)
        losses = sum(weight * own for weight, own in zip(_BEAT_WEIGHTS, missed.sum(dim=2).T)) + invented.sum(dim=(1, 2))
        return TimedOutput(losses / is_labelled[:, 0].sum(dim=1).clamp(min=1))


@register_head("segments")
class SegmentHead(TimedHead):
    kinds, channels, reach_seconds = ("segments",), 128, 1.25

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=2)

    def forward(self, encoded: Encoded) -> TimedOutput:
        logits, labels = self._logits_and_labels(encoded)
        true, steps = labels.long() - 1, (labels != UNLABELLED).sum(dim=1)
        losses = F.cross_entropy(logits.transpose(1, 2), true, ignore_index=-1, reduction="none", label_smoothing=0.05)
        right = (logits.argmax(dim=2) == true).sum(dim=1)
        return TimedOutput(losses.sum(dim=1) / steps.clamp(min=1), torch.stack([right, steps]))

    @staticmethod
    def ratios(totals: Mapping[str, float]) -> Ratios:
        return {"accuracy/target": (totals["right_steps"], totals["steps"])} if "right_steps" in totals else {}

    @property
    def metric_names(self) -> list[str]:
        return ["accuracy/target"]

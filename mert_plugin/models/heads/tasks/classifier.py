"""Classes, tags or numbers for a whole clip: a linear layer on a learnt mix of all layers' means over time."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.checkpoints.format import TARGET
from mert_plugin.config.options.criterion import CriterionOptions
from mert_plugin.data.batches import UpdateChoices
from mert_plugin.models.heads.base import HeadSetup, Ratios
from mert_plugin.models.heads.encoded import Encoded
from mert_plugin.models.heads.registry import register_head
from mert_plugin.models.heads.tasks.base import GAIN, TaskHead

LABEL_SMOOTHING = 0.1


class ClassifierOutput(NamedTuple):
    loss: Tensor  # [clips]
    is_correct: Tensor | None  # [clips], for classes


@register_head("classifier")
class ClassifierHead(TaskHead):
    """Its weights start at zero, so that it first gives every answer the same score."""

    kinds: ClassVar[tuple[str, ...]] = ("class", "tags", "regression")

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        self._chooses_one = self.target.kind in ("class", "key")
        self._build(setup)

    def _build(self, setup: HeadSetup) -> None:
        self.weight = nn.Parameter(torch.zeros(len(self.target.outputs), setup.family.width))
        self.bias = nn.Parameter(torch.zeros(len(self.target.outputs)))

    def _affine(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias that lead from the mix of layers to the logits."""
        return GAIN * self.weight, GAIN * self.bias

    def logits(self, pooled: Tensor) -> Tensor:
        """From [clips, layers, width] to logits, or to standardised numbers."""
        mixed = (pooled * (GAIN * self.layer_weights).softmax(dim=0)[:, None]).sum(dim=1)
        return F.linear(mixed, *self._affine())

    def forward(self, encoded: Encoded) -> ClassifierOutput:
        logits = self.logits(torch.stack([encoded.pooled(layer.float()) for layer in encoded.layers], dim=1))
        true = encoded.batch.extras[TARGET]
        if self._chooses_one:
            losses = F.cross_entropy(logits, true, reduction="none", label_smoothing=LABEL_SMOOTHING)
            return ClassifierOutput(losses, logits.argmax(dim=1) == true.argmax(dim=1))
        loss = F.binary_cross_entropy_with_logits if self.target.kind == "tags" else F.mse_loss
        return ClassifierOutput(loss(logits, true, reduction="none").mean(dim=1), None)

    def summed(
        self, output: ClassifierOutput, counts: Tensor, criterion: CriterionOptions
    ) -> tuple[Tensor, dict[str, Tensor]]:
        log = {} if output.is_correct is None else {"correct": (output.is_correct * counts).sum()}
        return (output.loss * counts).sum(), log

    @staticmethod
    def ratios(totals: Mapping[str, float]) -> Ratios:
        return {"accuracy/target": (totals["correct"], totals["sample_size"])} if "correct" in totals else {}

    @property
    def metric_names(self) -> list[str]:
        return ["accuracy/target"] if self._chooses_one else []

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        return 0  # once for a clip, which is next to nothing

    def plain_weights(self) -> dict[str, Tensor]:
        """Without the gain, and giving numbers in their own units."""
        means, deviations = torch.tensor(self.target.means), torch.tensor(self.target.deviations)
        weight, bias = self._affine()
        return {
            "layer_weights": GAIN * self.layer_weights,
            "weight": weight * deviations[:, None],
            "bias": bias * deviations + means,
        }

    def values(self, pooled: Tensor) -> Tensor:
        """Logits, or numbers in their own units."""
        return self.logits(pooled) * pooled.new_tensor(self.target.deviations) + pooled.new_tensor(self.target.means)

    def answers(self, layers: Sequence[Tensor]) -> Tensor:
        values = self.values(torch.stack([layer.mean(dim=1) for layer in layers], dim=1))
        if self._chooses_one:
            return values.softmax(dim=1)
        return values.sigmoid() if self.target.kind == "tags" else values

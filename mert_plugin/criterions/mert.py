"""The fairseq criterions: `mert` for pretraining, and `mert_supervised` for fine-tuning."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from torch import Tensor

from mert_plugin.config.sections import CriterionOptions
from mert_plugin.config.support import schema
from mert_plugin.config.task import SUPERVISED
from mert_plugin.data.batches import Batch
from mert_plugin.models.heads.base import REGISTERED
from mert_plugin.models.pretrainer import Terms

MertCriterionConfig: Any = schema(CriterionOptions, FairseqDataclass)


class HeadsCriterion(FairseqCriterion):
    """The sum of the heads' losses, and what is logged of it."""

    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__(task)
        self.cfg, self.options = cfg, CriterionOptions.of(cfg)

    def counts(self, sample: Batch) -> Tensor:
        """Each clip's part of the sample size, [clips]. It stays the same however micro-batches are merged."""
        raise NotImplementedError

    def forward(self, model: Any, sample: Batch, reduce: bool = True) -> tuple[Tensor, Any, dict[str, Any]]:
        """The summed loss in nats, the sample size, and sums for the log. All stay on the device."""
        terms: Terms = model(sample)
        counts = self.counts(terms.batch)
        sample_size = counts.sum().long()
        extra, log = self.extra_loss(model, sample, terms, sample_size)
        loss = counts.new_zeros(()) if extra is None else extra
        for name, output in terms.heads.items():
            weighted, sums = model.loss_heads[name].summed(output, counts, self.options)
            loss, log = loss + weighted, {**log, **sums}
        sizes = {"sample_size": sample_size, "ntokens": sample_size, "nsentences": (counts > 0).sum()}
        return loss, sample_size, {**log, "loss": loss.detach(), **sizes}

    def extra_loss(
        self, model: Any, sample: Batch, terms: Terms, sample_size: Tensor
    ) -> tuple[Tensor | None, dict[str, Any]]:
        """For a subclass: one more term, summed over `sample_size` frames, and its entries for the logging output."""
        return None, {}

    @classmethod
    def reduce_metrics(cls, logging_outputs: Sequence[Mapping[str, Any]]) -> None:
        """Each entry `loss/NAME` is divided by the sample size. `loss` itself is in bits, as fairseq logs it."""
        totals: dict[str, float] = defaultdict(float)
        for log in logging_outputs:
            for key, value in log.items():
                totals[key] += float(value)
        size = totals["sample_size"]
        ratios = {"loss": (totals["loss"] / math.log(2), size)}
        ratios |= {name: (total, size) for name, total in totals.items() if name.startswith("loss/")}
        for head in REGISTERED.values():
            ratios |= head.ratios(totals)
        for name, (total, count) in ratios.items():
            if count:
                metrics.log_scalar(name, total / count, count)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


@register_criterion("mert", dataclass=MertCriterionConfig)
class MertCriterion(HeadsCriterion):
    """The fairseq criterion `mert`."""

    def counts(self, sample: Batch) -> Tensor:
        """As in HuBERT, the sample size is the number of frames whose labels count in the loss."""
        assert sample.mask is not None
        weights = self.options.pred_masked_weight, self.options.pred_nomask_weight
        selections = sample.mask.masked, sample.mask.unmasked
        return torch.stack([selection.counts for weight, selection in zip(weights, selections) if weight]).sum(dim=0)


@register_criterion(SUPERVISED, dataclass=MertCriterionConfig)
class SupervisedCriterion(HeadsCriterion):
    """The fairseq criterion `mert_supervised`, which `mert finetune` uses."""

    def counts(self, sample: Batch) -> Tensor:
        """The sample size is the number of clips."""
        return sample.clips.weights

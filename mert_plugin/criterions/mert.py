"""The fairseq criterion `mert`."""

from collections.abc import Mapping
from typing import Any

from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from torch import Tensor

from mert_plugin.config.options import CriterionOptions
from mert_plugin.config.support import schema
from mert_plugin.criterions.objective import Objective
from mert_plugin.models.pretrainer import Terms, UpdateChoices


@register_criterion("mert", dataclass=schema(CriterionOptions, FairseqDataclass))
class MertCriterion(FairseqCriterion):
    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__(task)
        self.objective = Objective(CriterionOptions.of(cfg), task.options.label_names, max(task.label_rows))

    def forward(self, model: Any, sample: Mapping[str, Any], reduce: bool = True) -> tuple[Tensor, int, dict[str, Any]]:
        """The summed loss, the frames that it covers, and `sums` (see `Objective.keys`) with the model's `terms`."""
        terms: Terms = model(
            sample["source"], sample["labels"], sample["draws"], sample.get("choices", UpdateChoices())
        )
        loss, frames, sums = self.objective(terms)
        return loss, frames, {"sums": sums, "terms": terms}

    def log(self, sums: Mapping[str, float]) -> None:
        """Add sums over all ranks to fairseq's meters."""
        for name, (value, weight) in self.objective.means(sums).items():
            metrics.log_scalar(name, value, weight)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True

"""A model with new parameters and buffers: a batch norm on the front end's features."""

from typing import Any

from fairseq.models import register_model
from torch import Tensor, nn

from mert_plugin.models.mert import MertModel, MertModelConfig


@register_model("normed_mert", dataclass=MertModelConfig)
class NormedMert(MertModel):
    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__(cfg, task)
        self.feature_norm = nn.BatchNorm1d(self.family.channels)

    def project(self, features: Tensor) -> Tensor:
        return super().project(self.feature_norm(features.mT).mT)

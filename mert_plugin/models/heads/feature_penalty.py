"""HuBERT's penalty on the mean square of the front end's features."""

from torch import Tensor

from mert_plugin.config.sections import CriterionOptions
from mert_plugin.models.heads.base import Encoded, Head, HeadSetup, register_head


@register_head("feature_penalty")
class FeaturePenalty(Head):
    has_flat_options = True

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        self._channels = setup.family.channels if setup.family.has_feature_penalty else 0

    @classmethod
    def is_enabled(cls, setup: HeadSetup) -> bool:
        return setup.target is None

    def loss_weight(self, criterion: CriterionOptions) -> float:
        return criterion.penalty_weight

    def forward(self, encoded: Encoded) -> Tensor:
        features = encoded.features
        if not self._channels:
            return features.new_zeros(1)
        squares = (features if features.shape[2] == self._channels else features[..., : self._channels]).square()
        return squares.mean()[None] if encoded.is_uniform else encoded.mean(squares.mean(dim=2))

"""The fairseq model `mert_classifier`, which `mert finetune` trains."""

import dataclasses
from typing import Any

from fairseq.models import BaseFairseqModel, register_model
from torch import Tensor

from mert_plugin.checkpoints.stored_names import rename_for_model
from mert_plugin.config.options.model import ModelOptions
from mert_plugin.config.options.task import CLASSIFIER
from mert_plugin.data.batches import Batch
from mert_plugin.encoders.low_rank import train_low_rank
from mert_plugin.models.heads import Encoded
from mert_plugin.models.schema import MertModelConfig
from mert_plugin.models.with_heads import ModelWithHeads, Terms


@register_model(CLASSIFIER, dataclass=MertModelConfig)
class Classifier(ModelWithHeads, BaseFairseqModel):
    """It encodes each crop whole, without masks or layerdrop."""

    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__(ModelOptions.of(cfg), task.options, {}, task.target)
        self.corruption = dataclasses.replace(self.corruption, masks=False)
        self.mask_emb.requires_grad_(False)
        train_low_rank(self)

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> "Classifier":
        return cls(cfg, task)

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        rename_for_model(state_dict, is_fine_tuned=True)

    def forward(self, batch: Batch) -> Terms:
        features = self.front_end(batch.heard if self.training else batch.source, batch.lengths)
        frames = None if batch.lengths is None else self.framing.frames(batch.lengths)
        layers = self.encode(self.project(features), frames).layers
        return self.through_heads(Encoded(batch, features, list(layers), frames))

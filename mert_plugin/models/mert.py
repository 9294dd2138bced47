"""The fairseq model `mert`."""

from typing import Any

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel, register_model
from torch import Tensor

from mert_plugin.checkpoints.format import without_kernels
from mert_plugin.config.options import ModelOptions, is_random_projection
from mert_plugin.config.support import schema
from mert_plugin.models.pretrainer import SPECIAL_ROWS, Pretrainer


@register_model("mert", dataclass=schema(ModelOptions, FairseqDataclass))
class MertModel(Pretrainer, BaseFairseqModel):
    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> "MertModel":
        options = ModelOptions.of(cfg)
        rows = {
            name: SPECIAL_ROWS + options.rq_codebook_size if is_random_projection(name) else len(task.symbols[name])
            for name in task.options.label_names
        }
        return cls(options, task.options.sample_rate, rows)

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        for key in state_dict.keys() - without_kernels(state_dict).keys():
            del state_dict[key]

    def set_num_updates(self, num_updates: int) -> None:
        """Nothing here follows the update count, and the inherited method walks every module."""

    def extract_features(
        self, source: Tensor, padding_mask: Tensor | None = None, mask: bool = False, output_layer: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """As `HubertModel.extract_features`, for clips of one length. `output_layer` counts from 1."""
        if mask or (padding_mask is not None and torch.any(padding_mask)):
            raise ValueError("extract_features takes neither masks nor padding. For padded clips use mert_plugin.load.")
        states, output = self.states(source)
        return output if output_layer is None else states[output_layer], None

"""The fairseq models: `mert` for pretraining, and `mert_classifier` for fine-tuning."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel, register_model
from torch import Tensor

from mert_plugin.config.model import ModelOptions
from mert_plugin.config.support import schema
from mert_plugin.config.task import CLASSIFIER
from mert_plugin.data.batches import Batch, Mask
from mert_plugin.dsp.framing import within
from mert_plugin.encoders.checkpoints.migration import rename_for_model, untrained_heads, without_kernels
from mert_plugin.encoders.family import train_low_rank
from mert_plugin.models.heads import Encoded
from mert_plugin.models.pretrainer import ModelWithHeads, Pretrainer, Terms

# The model's options as the dataclass that fairseq registers.

MertModelConfig: Any = schema(ModelOptions, FairseqDataclass)


@register_model("mert", dataclass=MertModelConfig)
class MertModel(Pretrainer, BaseFairseqModel):
    """The fairseq model `mert`."""

    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__(ModelOptions.of(cfg), task.options, task.file_label_sets)
        self.cfg = cfg

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> "MertModel":
        return cls(cfg, task)

    def upgrade_state_dict_named(self, state_dict: dict[str, Tensor], name: str) -> None:
        for key in state_dict.keys() - without_kernels(state_dict).keys():
            del state_dict[key]
        rename_for_model(state_dict, is_fine_tuned=False)
        if "mask_emb" in state_dict:  # a whole model, and not only some of its tensors
            for head in untrained_heads(self.options, state_dict).keys() & self.loss_heads.keys():
                del self.loss_heads[head]

    def forward(
        self,
        source: Batch | Tensor,
        target_list: Sequence[Tensor] | None = None,
        padding_mask: Tensor | None = None,
        mask: bool = True,
        features_only: bool = False,
        output_layer: int | None = None,
    ) -> Any:
        """The `Terms` of a batch; or, with the arguments of `HubertModel.forward`, of audio [clips, samples].

        `target_list` has the rows [clips, labels] of each label set from files. `padding_mask` is true after each
        clip's end. With `features_only` the result is HuBERT's: `x` (of `output_layer`, which counts from 1),
        `padding_mask` (of frames) and `features` (the first layer's input, before positions).
        """
        if isinstance(source, Batch):
            return self.terms(source if source.mask is not None else self._with_mask(source, True))
        lengths = None if padding_mask is None else (~padding_mask.bool()).sum(dim=1)
        if not features_only:
            if len(target_list or ()) != sum(label_set.online_teacher is None for label_set in self.label_sets):
                raise ValueError("Give target_list, with one tensor for each label set from files; or features_only.")
            source = source if padding_mask is None else source.masked_fill(padding_mask.bool(), 0)
            labels = torch.stack(list(target_list)) if target_list else None
            return self.terms(self._with_mask(Batch.of(source, labels=labels, lengths=lengths), mask))

        frames = None if lengths is None else self.framing.frames(lengths)
        size, is_masked = self.framing.frames(source.shape[1]), None
        if mask:
            drawn = self._draw([size] * len(source) if frames is None else frames.tolist(), size)
            is_masked = torch.from_numpy(drawn).to(source.device)
        x = features = self.project(self.front_end(self.masked_audio(source, is_masked), lengths))
        states = self.encode(self.masked_frames(x, is_masked), frames)
        return {
            "x": states.last_hidden_state if output_layer is None else states.hidden_states[output_layer],
            "padding_mask": None if frames is None else ~within(frames, x.shape[1]),
            "features": features[..., : self.family.width],
        }

    def extract_features(
        self,
        source: Tensor,
        padding_mask: Tensor | None = None,
        mask: bool = False,
        output_layer: int | None = None,
        ret_conv: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the features and their padding mask, as `HubertModel.extract_features` does."""
        result = self.forward(
            source, padding_mask=padding_mask, mask=mask, features_only=True, output_layer=output_layer
        )
        return result["features" if ret_conv else "x"], result["padding_mask"]

    def _draw(self, frames: list[int], size: int) -> np.ndarray:
        """Draw a mask from NumPy's global generator, as HuBERT does."""
        rng = np.random.default_rng(np.random.randint(2**31))
        return self.corruption.padded_mask(rng, frames, size, 0)

    def _with_mask(self, batch: Batch, masks: bool) -> Batch:
        clips, samples = batch.source.shape
        labels = None if batch.labels is None else batch.labels.shape[-1]
        lengths = [samples] * clips if batch.lengths is None else batch.lengths.tolist()
        frames, size = [self.corruption.frames(n, labels) for n in lengths], self.corruption.frames(samples, labels)
        return batch.replace(mask=Mask.of_each(self._draw(frames, size) & masks, frames)).to(batch.source.device)


@register_model(CLASSIFIER, dataclass=MertModelConfig)
class Classifier(ModelWithHeads, BaseFairseqModel):
    """The fairseq model `mert_classifier`, which `mert finetune` trains.

    It encodes each crop whole, without masks or layerdrop.
    """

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

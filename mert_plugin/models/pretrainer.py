"""Masked prediction: from a batch, through the encoder, to the heads."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from mert_plugin.config.label_sets import LabelSet
from mert_plugin.config.options.model import ModelOptions
from mert_plugin.config.options.task import TaskOptions
from mert_plugin.data.batches import Batch
from mert_plugin.dsp.framing import within
from mert_plugin.errors import UserError
from mert_plugin.models.heads import Encoded
from mert_plugin.models.with_heads import ModelWithHeads, Terms


class Pretrainer(ModelWithHeads):
    def __init__(self, options: ModelOptions, task: TaskOptions, file_label_sets: Mapping[str, LabelSet]) -> None:
        super().__init__(options, task, file_label_sets)
        if options.lora_rank:
            raise UserError("model.lora_rank is only for `mert finetune`. To train less, set model.trained_layers.")
        if options.frozen_projection:
            self.post_extract_proj.requires_grad_(False)
        if options.feature_grad_mult == 0:
            self.feature_extractor.requires_grad_(False)

    def dropped_layers(self, rng: np.random.Generator) -> tuple[int, ...]:
        return tuple(np.flatnonzero(rng.random(self.family.layers) < self.options.encoder_layerdrop).tolist())

    def masked_audio(self, waveform: Tensor, is_masked: Tensor | None) -> Tensor:
        return waveform if is_masked is None else self.family.masked_audio(waveform, is_masked, self.training)

    def masked_frames(self, x: Tensor, is_masked: Tensor | None) -> Tensor:
        if is_masked is None or not self.family.has_mask_embedding:
            return x
        return torch.where(is_masked[..., None], self.mask_emb, x)

    def terms(self, batch: Batch) -> Terms:
        gradient_scale, mask = self.options.feature_grad_mult, batch.mask
        assert mask is not None
        frames = mask.is_masked.shape[1]
        present = None if mask.frames is None else within(mask.frames, frames)

        waveform = self.masked_audio(batch.heard if self.training else batch.source, mask.is_masked)
        features = self.front_end(waveform, batch.lengths)[:, :frames]
        if features.requires_grad and gradient_scale != 1:  # the same values, with a scaled gradient
            features = features.detach() + gradient_scale * (features - features.detach())
        x = self.masked_frames(self.project(features), mask.is_masked)
        states: list[Tensor] = []
        x = self.encoder(x, present, batch.choices.dropped_layers, states=states)
        return self.through_heads(Encoded(batch, features, [*states[: self.family.layers], x], mask.frames))

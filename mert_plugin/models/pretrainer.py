"""An encoder with its heads, and masked prediction. This needs no fairseq."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mert_plugin.config.model import ModelOptions
from mert_plugin.config.task import LabelSet, TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Batch, UpdateChoices
from mert_plugin.data.targets import Target
from mert_plugin.dsp.augmentation import Corruption
from mert_plugin.dsp.framing import within
from mert_plugin.encoders.family import Backbone
from mert_plugin.encoders.layers import full_precision
from mert_plugin.models.heads import Encoded, HeadSetup
from mert_plugin.models.heads.base import build_heads

# An encoder with the heads that its options turn on.


class Terms(NamedTuple):
    """What a model gives the criterion."""

    batch: Batch  # with the mask that the model drew, if it came without one
    output: Tensor  # of the encoder, [clips, frames, width]
    heads: dict[str, Any]  # each head's output, by name
    lower: Sequence[Tensor] = ()  # the layers below the output, from the first layer's input up


class ModelWithHeads(Backbone):
    def __init__(
        self,
        options: ModelOptions,
        task: TaskOptions,
        file_label_sets: Mapping[str, LabelSet],
        target: Target | None = None,
    ) -> None:
        super().__init__(options, task.sample_rate)
        self.loss_heads: Any = nn.ModuleDict(
            build_heads(HeadSetup(options, task, self.family, file_label_sets, target))
        )
        pairs = any(head.needs_pairs for head in self.loss_heads.values())
        self.corruption = dataclasses.replace(Corruption.of(options, self.framing, task.label_rate), pairs=pairs)
        self.freeze_lower_layers()

    @property
    def compares_clips(self) -> bool:
        """Whether a clip's loss depends on the others in its pass, which must then be exactly one micro-batch."""
        return self.family.has_batch_norm or any(head.compares_clips for head in self.loss_heads.values())

    @property
    def label_sets(self) -> list[LabelSet]:
        return [label_set for head in self.loss_heads.values() for label_set in head.label_sets]

    def through_heads(self, encoded: Encoded) -> Terms:
        with full_precision(encoded.layers[-1]):
            heads = {name: head(encoded) for name, head in self.loss_heads.items()}
        return Terms(encoded.batch, encoded.layers[-1], heads, encoded.layers[:-1])

    def dropped_layers(self, rng: np.random.Generator) -> tuple[int, ...]:
        return ()

    def choose(self, rng: np.random.Generator) -> UpdateChoices:
        """The draws of one update, with the LayerDrop of its first micro-batch."""
        choices = UpdateChoices(self.dropped_layers(rng))
        for head in self.loss_heads.values():
            choices = head.choose(rng, choices)
        return choices

    def idle_parameters(self, choices: UpdateChoices) -> list[nn.Parameter]:
        """The parameters that get no gradient in an update with `choices`."""
        idle = [parameter for index in choices.dropped_layers for parameter in self.encoder.layers[index].parameters()]
        idle += [parameter for head in self.loss_heads.values() for parameter in head.idle_parameters(choices)]
        return [parameter for parameter in idle if parameter.requires_grad]

    def flops(self, batch: Batch, choices: UpdateChoices) -> float:
        """The cost of training on a micro-batch: products with weights, without targets or recomputation."""
        (clips, samples), mask = batch.source.shape, batch.mask
        frames, masked = (
            (mask.is_masked.shape[1], len(mask.masked.places)) if mask else (self.framing.frames(samples), 0)
        )
        encoder = self.family.products(samples, frames, self.family.layers - len(choices.dropped_layers))
        heads = sum(head.products(clips * frames, masked, choices) for head in self.loss_heads.values())
        return 6.0 * (clips * encoder + heads)  # two operations for a product, and two more products backward


class Pretrainer(ModelWithHeads):
    """Masked prediction: from a batch, through the encoder, to the heads."""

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

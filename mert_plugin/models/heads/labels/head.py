"""The head that predicts labels from the cosine between a projected frame and each label's embedding, or linearly."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.config.label_sets import SPECIAL_ROWS
from mert_plugin.config.options.criterion import CriterionOptions
from mert_plugin.data.batches import Batch, UpdateChoices
from mert_plugin.models.heads.base import Head, HeadSetup, Monitor, Ratios
from mert_plugin.models.heads.encoded import Encoded
from mert_plugin.models.heads.labels import metrics, transfer
from mert_plugin.models.heads.labels.cross_entropy import Scored, Scores, score
from mert_plugin.models.heads.registry import register_head
from mert_plugin.teachers.base import Setup, build_teacher


class LabelOutput(NamedTuple):
    label_sets: tuple[int, ...]  # those that were scored
    masked: Scores | None
    unmasked: Scores | None


@register_head("labels")
class LabelHead(Head):
    has_flat_options = True
    weight_options = ("linear_head", "final_dim", "untie_final_proj", "rq_codebook_size", "melrvq_bands")

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        options, task, hop = setup.model, setup.task, setup.family.framing.hop_samples
        self._model_options, self._labels_per_frame = options, task.label_rate * hop / task.sample_rate
        teacher_setup = Setup(task.sample_rate, hop, codes=options.rq_codebook_size, bands=options.melrvq_bands)
        teacher_setup = dataclasses.replace(teacher_setup, tokenizer_updates=options.tokenizer_updates)
        teachers = {
            name: build_teacher(name, dataclasses.replace(teacher_setup, labels=labels))
            for name, labels in task.online_labels.items()
        }
        self.teachers: Any = nn.ModuleDict(teachers)
        self.label_sets = [
            teachers[name].label_set(label) if (name := task.online_teacher(label)) else setup.file_label_sets[label]
            for label in task.label_names
        ]
        self._rows = [label_set.rows for label_set in self.label_sets]
        self._sources = [(label_set.name, label_set.online_teacher) for label_set in self.label_sets]

        width, sets = setup.family.width, len(self.label_sets)
        self._width, self._size = width, options.final_dim or width
        self._has_separate_projections = options.untie_final_proj and options.random_codebook > 0
        if options.linear_head:  # each row is a label's weights and its bias, drawn as for `nn.Linear`
            self.embeddings = nn.Parameter((2 * torch.rand(sum(self._rows), width + 1) - 1) / width**0.5)
            self._has_separate_projections = False
            return
        self.embeddings = nn.Parameter(torch.rand(sum(self._rows), self._size))
        if self._has_separate_projections:
            self.projections = nn.ModuleList(nn.Linear(width, self._size) for _ in range(sets))
        else:
            self.projection = nn.Linear(width, self._size * (sets if options.untie_final_proj else 1))

    @classmethod
    def is_enabled(cls, setup: HeadSetup) -> bool:
        return bool(setup.task.label_names)

    def forward(self, encoded: Encoded) -> LabelOutput:
        options, mask, output = self._model_options, encoded.mask, encoded.layers[-1]
        sets = encoded.batch.choices.label_sets or tuple(range(len(self._rows)))
        states, targets = output.flatten(0, 1), self._targets(encoded.batch, output.shape[1], sets)
        dtype = torch.bfloat16 if encoded.product_dtype == torch.bfloat16 else output.dtype  # sums could overflow fp16
        if options.skip_masked or options.skip_nomask:
            selection = mask.unmasked if options.skip_masked else mask.masked
            scored = self._score(states.index_select(0, selection.places), targets[:, selection.places], sets, dtype)
            scores = scored.summed(selection)
            return LabelOutput(sets, None, scores) if options.skip_masked else LabelOutput(sets, scores, None)
        every = self._score(states, targets, sets, dtype)  # each frame once, however the selections are padded
        masked, unmasked = (every.at(each.places).summed(each) for each in (mask.masked, mask.unmasked))
        return LabelOutput(sets, masked, unmasked)

    def _targets(self, batch: Batch, frames: int, sets: Sequence[int]) -> Tensor:
        """Embedding rows, [sets, clips × frames]."""
        from_files: list[Tensor] = []
        computed: dict[str, Tensor] = {}
        if batch.labels is not None:
            positions = torch.arange(frames, device=batch.labels.device) * self._labels_per_frame
            from_files = list(batch.labels[:, :, positions.long()].long().unbind())
        for teacher in self.teachers.values():
            codes = teacher(batch.source, batch.lengths)[:, :, :frames] + SPECIAL_ROWS
            computed.update(zip(teacher.codebooks, codes.unbind()))
        every = [computed[name] if teacher else from_files.pop(0) for name, teacher in self._sources]
        return torch.stack([every[index] for index in sets]).flatten(1)

    def _score(self, states: Tensor, targets: Tensor, sets: Sequence[int], dtype: torch.dtype) -> Scored:
        if self._model_options.linear_head:
            return self._score_linearly(states, targets, sets, dtype)
        layers = [self.projections[index] for index in sets] if self._has_separate_projections else [self.projection]
        weight, bias = (torch.cat([getattr(layer, name) for layer in layers]).to(dtype) for name in ("weight", "bias"))
        projected = F.linear(states.to(dtype), weight, bias).to(states.dtype).unflatten(1, (-1, self._size))
        queries = F.normalize(projected, dim=-1, eps=1e-8) / self._model_options.logit_temp
        queries = queries.transpose(0, 1).expand(len(sets), -1, -1)  # a tied projection serves every set
        tables = F.normalize(self.embeddings, dim=-1, eps=1e-8).split(self._rows)
        return score(queries, [tables[index] for index in sets], targets, dtype)

    def _score_linearly(self, states: Tensor, targets: Tensor, sets: Sequence[int], dtype: torch.dtype) -> Scored:
        """The bias takes eight columns, so that the products stay aligned. The special symbols have no logits."""
        queries = F.pad(states, (0, 8), value=1).expand(len(sets), -1, -1)
        tables = F.pad(self.embeddings, (0, 7)).split(self._rows)
        codes = (targets - SPECIAL_ROWS).clamp(min=0)
        scored = score(queries, [tables[index][SPECIAL_ROWS:] for index in sets], codes, dtype)
        return Scored(scored.losses, scored.predicted + SPECIAL_ROWS, targets)

    def summed(
        self, output: LabelOutput, counts: Tensor, criterion: CriterionOptions
    ) -> tuple[Tensor, dict[str, Tensor]]:
        names, losses, log = [self._sources[index][0] for index in output.label_sets], [], {}
        weights = criterion.pred_masked_weight, criterion.pred_nomask_weight
        share = 1 / len(names) if self._model_options.linear_head else 1
        for kind, weight, scores in zip(metrics.KINDS, weights, (output.masked, output.unmasked)):
            if scores is not None:
                losses += [weight * share * scores.loss.sum()] if weight else []
                log.update(metrics.totals(scores, kind, names, max(self._rows)))
        return torch.stack(losses).sum(), log

    @staticmethod
    def ratios(totals: Mapping[str, float]) -> Ratios:
        return metrics.ratios(totals)

    @property
    def metric_names(self) -> list[str]:
        options = self._model_options
        kinds = [] if options.skip_masked else ["loss", "accuracy", "commonest", "labels_true", "labels_predicted"]
        kinds += [] if options.skip_nomask else ["loss_unmasked", "accuracy_unmasked"]
        return [f"{kind}/{label_set.name}" for kind in kinds for label_set in self.label_sets]

    def monitor(self) -> Monitor:
        return metrics.LabelUsage(self.label_sets, self.embeddings.device)

    def choose(self, rng: np.random.Generator, choices: UpdateChoices) -> UpdateChoices:
        if (count := self._model_options.random_codebook) <= 0:
            return choices
        return choices._replace(label_sets=tuple(sorted(rng.choice(len(self._rows), count, replace=False).tolist())))

    def idle_parameters(self, choices: UpdateChoices) -> list[nn.Parameter]:
        if not (self._has_separate_projections and choices.label_sets):
            return []
        idle = (layer for index, layer in enumerate(self.projections) if index not in choices.label_sets)
        return [parameter for layer in idle for parameter in layer.parameters()]

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        options, rows = self._model_options, [self._rows[n] for n in choices.label_sets or range(len(self._rows))]
        scored = masked_frames * (not options.skip_masked) + (frames - masked_frames) * (not options.skip_nomask)
        if options.linear_head:
            return scored * self._width * sum(rows)
        return scored * self._size * (self._width * (len(rows) if options.untie_final_proj else 1) + sum(rows))

    @classmethod
    def changes(cls, stored: Checkpoint, run: Checkpoint) -> list[str]:
        return super().changes(stored, run) + transfer.changes(stored, run)

    def for_resume(self, stored: Checkpoint, run: Checkpoint) -> Checkpoint:
        return transfer.for_resume(stored, run)

    def for_warm_start(self, offered: dict[str, Tensor], stored: Checkpoint, run: Checkpoint) -> list[str]:
        return transfer.for_warm_start(offered, stored, run)

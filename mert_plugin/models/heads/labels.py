"""Predicting the teachers' labels, as HuBERT does."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mert_plugin.config.sections import CriterionOptions
from mert_plugin.config.task import SPECIAL_ROWS, LabelSet
from mert_plugin.data.batches import Batch, FrameSelection, UpdateChoices
from mert_plugin.data.labels import perplexity
from mert_plugin.encoders.checkpoints.format import Checkpoint
from mert_plugin.models.heads import label_transfer
from mert_plugin.models.heads.base import Encoded, Head, HeadSetup, Monitor, Ratios, register_head
from mert_plugin.teachers.base import Setup, build_teacher


@register_head("feature_penalty")
class FeaturePenalty(Head):
    """HuBERT's penalty on the mean square of the front end's features."""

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


# The cross-entropy of cosine logits, for all label sets at once.

MOST_LOGITS = {"cpu": 2**22, "cuda": 2**28}  # that exist at one time
_ALIGNMENT = 8  # a GPU's fast products need sizes that are multiples of it


class LabelScores(NamedTuple):
    loss: Tensor  # the summed cross-entropy of each scored label set, [sets]
    predicted: Tensor  # rows, [sets, places]
    target: Tensor
    selection: FrameSelection


class ScoredFrames(NamedTuple):
    """The loss, the predicted row and the true row of each scored frame: [sets, places] each."""

    losses: Tensor
    predicted: Tensor
    target: Tensor

    def at(self, places: Tensor) -> "ScoredFrames":
        return ScoredFrames._make(each.index_select(1, places) for each in self)

    def summed(self, selection: FrameSelection) -> LabelScores:
        """`selection` has the places that were scored."""
        return LabelScores((self.losses * selection.weights).sum(dim=1), self.predicted, self.target, selection)


class _CrossEntropy(torch.autograd.Function):
    """Only the logits and their gradient have the size places × rows, and both stay in the type of the products.
    torch's own would make four more such tensors, in fp32.
    """

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, tables: Tensor, target: Tensor, rows: tuple[int, ...], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        low_tables, target = tables.to(dtype), target[..., None]
        logits = queries.to(dtype) @ low_tables.mT
        for own, count in zip(logits.unbind(), rows):
            own[:, count:].fill_(-torch.inf)
        (best, predicted), chances = logits.max(dim=-1, keepdim=True), logits.softmax(dim=-1)
        # By way of the likeliest row, since the target's own chance may underflow.
        best, true, chance = (
            each.to(queries.dtype) for each in (best, logits.gather(-1, target), chances.gather(-1, predicted))
        )
        ctx.save_for_backward(queries, low_tables, chances.scatter_add_(-1, target, chances.new_full(target.shape, -1)))
        ctx.mark_non_differentiable(predicted := predicted.squeeze(-1))
        return (best - true - chance.log()).squeeze(-1), predicted

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        queries, tables, errors = ctx.saved_tensors
        grad_tables = errors.mT @ (grad[..., None] * queries).to(errors.dtype)
        return grad[..., None] * (errors @ tables), grad_tables.to(grad.dtype), None, None, None


def score(queries: Tensor, tables: Sequence[Tensor], target: Tensor, dtype: torch.dtype) -> ScoredFrames:
    """Score `queries` [sets, places, size] against each set's embeddings [rows, size], multiplying in `dtype`.

    Many places are scored a stretch at a time, and the backward pass computes each stretch's logits again.
    """
    rows = tuple(len(table) for table in tables)
    most = -(-max(rows) // _ALIGNMENT) * _ALIGNMENT
    # The softmax ignores what all rows share. That is most of a young table, and would use up bf16's few digits.
    stacked = torch.stack([F.pad(table - table.detach().mean(dim=0), (0, 0, 0, most - len(table))) for table in tables])

    def scored(some_queries: Tensor, some_targets: Tensor) -> Any:
        return _CrossEntropy.apply(some_queries, stacked, some_targets, rows, dtype)

    step = max(1, MOST_LOGITS["cpu" if queries.is_cpu else "cuda"] // (len(tables) * most))
    if target.shape[1] <= step:
        losses, predicted = scored(queries, target)
    else:
        stretches = zip(queries.split(step, dim=1), target.split(step, dim=1))
        results = [checkpoint(scored, *stretch, use_reentrant=False, preserve_rng_state=False) for stretch in stretches]
        losses, predicted = (torch.cat(parts, dim=1) for parts in zip(*results))
    return ScoredFrames(losses, predicted, target)


# What is logged for each label set: sums that add up over passes and ranks, and how the labels are used.

KINDS = {"m": "", "u": "_unmasked"}  # masked and unmasked frames, and the suffix of their names in the log
_PER_SET = ("loss", "correct", "count", "top_predicted", "top_target")


def _histogram(rows: Tensor, weights: Tensor, size: int) -> Tensor:
    """From [sets, places] to counts [sets, size]. Unlike `bincount`, it does not wait for the device."""
    return weights.new_zeros(len(rows), size).scatter_add(1, rows, weights.expand_as(rows))


def totals(scores: LabelScores, kind: str, names: Sequence[str], most_rows: int) -> dict[str, Tensor]:
    """Sums such as `correct_m/NAME`. `top_…` is how often the commonest label was predicted, or was true."""
    weights = scores.selection.weights
    predicted, true = (_histogram(rows, weights, most_rows) for rows in (scores.predicted, scores.target))
    correct = ((scores.predicted == scores.target) * weights).sum(dim=1)
    columns = (scores.loss.detach(), correct, true.sum(dim=1), predicted.amax(dim=1), true.amax(dim=1))
    keys = [f"{key}_{kind}/{name}" for key in _PER_SET for name in names]
    return dict(zip(keys, torch.cat([column.float() for column in columns]).unbind()))


def ratios(sums: Mapping[str, float]) -> Ratios:
    """Losses are in bits per frame, as fairseq logs them."""
    result = {}
    for kind, suffix in KINDS.items():
        for name, count in counts_by_label_set(sums, kind).items():
            result[f"loss{suffix}/{name}"] = (sums[f"loss_{kind}/{name}"] / math.log(2), count)
            result[f"accuracy{suffix}/{name}"] = (sums[f"correct_{kind}/{name}"], count)
    return result


def counts_by_label_set(sums: Mapping[str, float], kind: str) -> dict[str, float]:
    prefix = f"count_{kind}/"
    return {key.removeprefix(prefix): count for key, count in sums.items() if key.startswith(prefix)}


class LabelUsage(Monitor):
    """Counts how often each label is true, and how often it is predicted, at masked frames."""

    def __init__(self, label_sets: Sequence[LabelSet], device: torch.device) -> None:
        self._label_sets, most_rows = label_sets, max(label_set.rows for label_set in label_sets)
        self._counts = torch.zeros(len(label_sets), 2, most_rows, dtype=torch.float64, device=device)
        self._usage: dict[str, np.ndarray] = {}  # for each label set, [true and predicted, rows]

    def add(self, output: Any, batch: Batch) -> None:
        if (scores := output.masked) is not None:
            size, weights = self._counts.shape[2], scores.selection.weights
            self._counts += torch.stack(
                [_histogram(rows, weights, size) for rows in (scores.target, scores.predicted)], 1
            )

    def scalars(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, float]:
        scalars = {}
        for label_set, pair in zip(self._label_sets, sum_over_ranks(self._counts).cpu().numpy()):
            if pair.any():
                self._usage[name := label_set.name] = pair[:, : label_set.rows]
                scalars[f"commonest/{name}"] = float(pair[0].max() / pair[0].sum())
                scalars[f"labels_true/{name}"], scalars[f"labels_predicted/{name}"] = map(perplexity, pair)
        return scalars

    def figures(self, scalars: Mapping[str, float]) -> dict[str, Any]:
        from mert_plugin.models.heads.figures import accuracy_figure, usage_figure  # matplotlib takes a while to import

        if not self._usage:
            return {}
        return {"accuracy": accuracy_figure(list(self._usage), scalars), "label_usage": usage_figure(self._usage)}


# The head that predicts labels from the cosine between a projected frame and each label's embedding, or linearly.


class LabelOutput(NamedTuple):
    label_sets: tuple[int, ...]  # those that were scored
    masked: LabelScores | None
    unmasked: LabelScores | None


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

    def _score(self, states: Tensor, targets: Tensor, sets: Sequence[int], dtype: torch.dtype) -> ScoredFrames:
        if self._model_options.linear_head:
            return self._score_linearly(states, targets, sets, dtype)
        layers = [self.projections[index] for index in sets] if self._has_separate_projections else [self.projection]
        weight, bias = (torch.cat([getattr(layer, name) for layer in layers]).to(dtype) for name in ("weight", "bias"))
        projected = F.linear(states.to(dtype), weight, bias).to(states.dtype).unflatten(1, (-1, self._size))
        queries = F.normalize(projected, dim=-1, eps=1e-8) / self._model_options.logit_temp
        queries = queries.transpose(0, 1).expand(len(sets), -1, -1)  # a tied projection serves every set
        tables = F.normalize(self.embeddings, dim=-1, eps=1e-8).split(self._rows)
        return score(queries, [tables[index] for index in sets], targets, dtype)

    def _score_linearly(self, states: Tensor, targets: Tensor, sets: Sequence[int], dtype: torch.dtype) -> ScoredFrames:
        """The bias takes eight columns, so that the products stay aligned. The special symbols have no logits."""
        queries = F.pad(states, (0, 8), value=1).expand(len(sets), -1, -1)
        tables = F.pad(self.embeddings, (0, 7)).split(self._rows)
        codes = (targets - SPECIAL_ROWS).clamp(min=0)
        scored = score(queries, [tables[index][SPECIAL_ROWS:] for index in sets], codes, dtype)
        return ScoredFrames(scored.losses, scored.predicted + SPECIAL_ROWS, targets)

    def summed(
        self, output: LabelOutput, counts: Tensor, criterion: CriterionOptions
    ) -> tuple[Tensor, dict[str, Tensor]]:
        names, losses, log = [self._sources[index][0] for index in output.label_sets], [], {}
        weights = criterion.pred_masked_weight, criterion.pred_nomask_weight
        share = 1 / len(names) if self._model_options.linear_head else 1
        for kind, weight, scores in zip(KINDS, weights, (output.masked, output.unmasked)):
            if scores is not None:
                losses += [weight * share * scores.loss.sum()] if weight else []
                log.update(totals(scores, kind, names, max(self._rows)))
        return torch.stack(losses).sum(), log

    @staticmethod
    def ratios(totals: Mapping[str, float]) -> Ratios:
        return ratios(totals)

    @property
    def metric_names(self) -> list[str]:
        options = self._model_options
        kinds = [] if options.skip_masked else ["loss", "accuracy", "commonest", "labels_true", "labels_predicted"]
        kinds += [] if options.skip_nomask else ["loss_unmasked", "accuracy_unmasked"]
        return [f"{kind}/{label_set.name}" for kind in kinds for label_set in self.label_sets]

    def monitor(self) -> Monitor:
        return LabelUsage(self.label_sets, self.embeddings.device)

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
        return super().changes(stored, run) + label_transfer.changes(stored, run)

    def for_resume(self, stored: Checkpoint, run: Checkpoint) -> Checkpoint:
        return label_transfer.for_resume(stored, run)

    def for_warm_start(self, offered: dict[str, Tensor], stored: Checkpoint, run: Checkpoint) -> list[str]:
        return label_transfer.for_warm_start(offered, stored, run)

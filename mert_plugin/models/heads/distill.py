"""Distillation: regressing the features of other models."""

import hashlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.fields import option, parse_list
from mert_plugin.config.paths import decode_path
from mert_plugin.config.sections import CriterionOptions
from mert_plugin.core.errors import UserError
from mert_plugin.dsp.framing import Framing, within
from mert_plugin.dsp.spectra import Examples, Resampler, set_exact_fft
from mert_plugin.encoders.checkpoints.format import Checkpoint
from mert_plugin.encoders.loading import load_encoder
from mert_plugin.models.heads.base import START_ANEW, Encoded, Head, HeadOptions, HeadSetup, register_head

# A frozen model whose standardised features are the targets.

_FITTED_CLIPS = 200
_LEAST_DEVIATION = 0.1  # as a share of the mean deviation, so that a constant feature does not become noise


class FeatureTeacher(nn.Module):
    """Its model stays outside the module tree, and so out of checkpoints, the optimiser and sharding."""

    identity: Tensor
    statistics: Tensor

    def __init__(self, source: str, layer: int | None, student: Framing) -> None:
        super().__init__()
        with torch.device("cpu"):  # also where the student is built on the meta device
            model = load_encoder(source).requires_grad_(False)
            set_exact_fft(model, False)
            self.resampler = Resampler(student.sample_rate_hz, model.sample_rate)
        layer = round(2 * model.depth / 3) if layer is None else layer
        if not -model.depth - 1 <= layer <= model.depth:
            raise UserError(
                f"{source} has layers 0 to {model.depth}. Choose model.heads.distill.teacher_layer among them."
            )
        self.source, self._layer, self._student = source, layer % (model.depth + 1), student
        self._held = (model,)
        self.width, self.gives_frames = model.width, model.gives_frames
        digest = hashlib.sha256(f"{model.identity} layer {self._layer}".encode()).digest()
        self.register_buffer("identity", torch.tensor(list(digest), dtype=torch.uint8))
        self.register_buffer("statistics", torch.stack([torch.zeros(self.width), torch.ones(self.width)]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to` moves the model too."""
        self._held[0]._apply(fn)
        return super()._apply(fn, recurse)

    @torch.no_grad()
    def _features(self, waveform: Tensor, lengths: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The features [clips, frames, width] at the model's own frame rate, and each clip's frames."""
        (model,), audio = self._held, self.resampler(waveform)
        shortest = model.framing.window_samples
        audio = F.pad(audio, (0, max(0, shortest - audio.shape[1])))
        lengths = None if lengths is None else self.resampler.samples(lengths).clamp(min=shortest)
        with torch.autocast(audio.device.type, dtype, enabled=dtype != torch.float32):
            states = model.states(audio, lengths)
        features = states.layers[self._layer].float()
        if lengths is None:
            return features, torch.full((len(audio),), features.shape[1], device=audio.device)
        return features, states.frames.to(audio.device)

    def fit_to(self, examples: Examples) -> None:
        clips = itertools.islice(examples()[1], _FITTED_CLIPS)
        rows = torch.cat(
            [self._features(clip[None].to(self.statistics.device), None, torch.float32)[0][0] for clip in clips]
        )
        if not rows.isfinite().all():
            raise UserError(
                f"{self.source} gives NaN or infinite features for the training clips. Distil another model."
            )
        deviations = rows.std(dim=0, correction=0)
        self.statistics[0] = rows.mean(dim=0)
        self.statistics[1] = deviations.clamp(min=max(1e-6, _LEAST_DEVIATION * float(deviations.mean())))

    def forward(self, waveform: Tensor, lengths: Tensor | None, frames: int, dtype: torch.dtype) -> Tensor:
        """The targets: [clips, `frames`, width] at the student's frames, or [clips, 1, width] for clip vectors."""
        features, counts = self._features(waveform, lengths, dtype)
        if self.gives_frames:
            features = at_frames(features, counts, self._held[0].framing, self._student, frames)
        return (features - self.statistics[0]) / self.statistics[1]


def at_frames(features: Tensor, counts: Tensor, given: Framing, wanted: Framing, frames: int) -> Tensor:
    """`features` [clips, their frames, width], of which each clip has `counts`, at so many `frames` of another rate.

    Each new frame is a triangular mean around its time: that interpolates a slower rate and averages a faster one.
    """

    def seconds(framing: Framing, count: int) -> Tensor:
        middles = framing.first_middle + framing.hop_samples * torch.arange(count, device=features.device)
        return middles / framing.sample_rate_hz

    theirs = seconds(given, features.shape[1])
    ours = torch.minimum(seconds(wanted, frames).maximum(theirs[0]), theirs[counts - 1][:, None])
    weights = (1 - (ours[..., None] - theirs).abs() * min(given.rate_hz, wanted.rate_hz)).clamp(min=0)
    weights = weights * within(counts, features.shape[1])[:, None]
    return weights @ features / weights.sum(dim=2, keepdim=True)


@register_head("distill")
class DistillHead(Head):
    """Regressing the standardised features of one or more teachers.

    One linear layer for each teacher. Teachers get the clean crop, so masked frames are predicted too.
    """

    can_be_captured = False

    @dataclass
    class Options(HeadOptions):
        weight: float = option(40.0, "the weight of each teacher's mean squared error", least=0)
        teachers: Any = option("[]", "the models to distil, as `--distill` names them")
        teacher_layer: int | None = option(None, "the teachers' layer to regress; by default two thirds of the way up")

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        sources = [str(decode_path(each)) for each in parse_list("model.heads.distill.teachers", self.options.teachers)]
        if not sources:
            raise UserError(
                "The distill head has no teacher. Give --distill MODEL, or 'model.heads.distill.teachers=[MODEL]'."
            )
        layer, framing = self.options.teacher_layer, setup.family.framing
        teachers = [FeatureTeacher(source, layer, framing) for source in sources]
        self.teachers: Any = nn.ModuleList(teachers)
        self.linears = nn.ModuleList(nn.Linear(setup.family.width, teacher.width) for teacher in teachers)

    def forward(self, encoded: Encoded) -> list[Tensor]:
        batch, states, losses = encoded.batch, encoded.layers[self.options.layer], []
        for teacher, linear in zip(self.teachers, self.linears):
            target = teacher(batch.source, batch.lengths, states.shape[1], encoded.product_dtype)
            if teacher.gives_frames:
                losses.append(encoded.mean((linear(states) - target).square().mean(dim=2)))
            else:
                losses.append((linear(encoded.pooled(states)) - target[:, 0]).square().mean(dim=1))
        return losses

    def summed(
        self, output: list[Tensor], counts: Tensor, criterion: CriterionOptions
    ) -> tuple[Tensor, dict[str, Tensor]]:
        totals = torch.stack([(counts * losses).sum() for losses in output])
        return self.loss_weight(criterion) * totals.sum(), dict(zip(self.metric_names, totals.detach().unbind()))

    @property
    def metric_names(self) -> list[str]:
        """The first teacher's loss is `loss/distill`, the second's `loss/distill_2`, and so on."""
        return [f"loss/{self.name}" + f"_{index + 1}" * bool(index) for index in range(len(self.teachers))]

    @property
    def identities(self) -> dict[str, Any]:
        return {f"the teacher {teacher.source}": teacher.identity.tolist() for teacher in self.teachers}

    def _other_teachers(self, weights: Mapping[str, Tensor]) -> list[int]:
        """The teachers whose stored layers were trained on another model's features."""
        stored = (weights.get(f"{self.prefix()}teachers.{n}.identity") for n in range(len(self.teachers)))
        return [n for n, then in enumerate(stored) if then is None or not torch.equal(then, self.teachers[n].identity)]

    def for_resume(self, stored: Checkpoint, run: Checkpoint) -> Checkpoint:
        for index in self._other_teachers(stored.weights):
            raise UserError(
                f"{stored.source} was distilled from other weights or another layer than "
                f"{self.teachers[index].source} has now. Give the same teachers in the same order, "
                f"or {START_ANEW}."
            )
        return stored

    def for_warm_start(self, offered: dict[str, Tensor], stored: Checkpoint, run: Checkpoint) -> list[str]:
        parts = tuple(
            f"{self.prefix()}{part}.{n}." for n in self._other_teachers(offered) for part in ("teachers", "linears")
        )
        for name in [name for name in offered if name.startswith(parts)]:
            del offered[name]
        return []

"""The heads of fine-tuning: for a whole clip, for its key, for beats and for segments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.sections import CriterionOptions
from mert_plugin.data.batches import UpdateChoices
from mert_plugin.data.targets import BEAT, NO_BEAT, TIMED_KINDS, UNLABELLED, Grid, Target
from mert_plugin.dsp.framing import within
from mert_plugin.dsp.spectra import OCTAVES, ConstantQ
from mert_plugin.encoders import family_of
from mert_plugin.encoders.checkpoints.format import PROBE, TARGET, Checkpoint
from mert_plugin.encoders.layers import Dropout
from mert_plugin.models.heads.base import Encoded, Head, HeadSetup, Ratios, register_head

# What the heads of fine-tuning share.

GAIN = 20.0  # on a head's weights, which therefore learn that much faster than the encoder's


class TaskHead(Head):
    """It answers the question of a fine-tuning, from a learnt mix of all layers."""

    has_flat_options = True
    kinds: ClassVar[tuple[str, ...]]  # of the targets that it learns

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        assert setup.target is not None
        self.target, self.depth = setup.target, setup.family.layers  # the last layer that it reads
        self.layer_weights = nn.Parameter(torch.zeros(setup.family.layers + 1))
        if (layer := setup.model.favoured_layer) >= 0:
            self.layer_weights.detach()[layer] = math.log(9 * setup.family.layers) / GAIN

    @classmethod
    def is_enabled(cls, setup: HeadSetup) -> bool:
        return setup.target is not None and setup.target.kind in cls.kinds

    def answers(self, layers: Sequence[Tensor]) -> Tensor:
        """From the encoder's layers, each [clips, frames, width], to probabilities or numbers.

        The result is [clips, outputs], or [clips, steps, outputs] for a target that lies in time.
        """
        raise NotImplementedError

    def for_warm_start(self, offered: dict[str, Tensor], stored: Checkpoint, run: Checkpoint) -> list[str]:
        for name in self.state_dict():  # a stored head answers another question
            offered.pop(self.prefix() + name, None)
        return []


# Classes, tags or numbers for a whole clip: a linear layer on a learnt mix of all layers' means over time.

LABEL_SMOOTHING = 0.1


class ClassifierOutput(NamedTuple):
    loss: Tensor  # [clips]
    is_correct: Tensor | None  # [clips], for classes


@register_head("classifier")
class ClassifierHead(TaskHead):
    """Its weights start at zero, so that it first gives every answer the same score."""

    kinds: ClassVar[tuple[str, ...]] = ("class", "tags", "regression")

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        self._chooses_one = self.target.kind in ("class", "key")
        self._build(setup)

    def _build(self, setup: HeadSetup) -> None:
        self.weight = nn.Parameter(torch.zeros(len(self.target.outputs), setup.family.width))
        self.bias = nn.Parameter(torch.zeros(len(self.target.outputs)))

    def _affine(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias that lead from the mix of layers to the logits."""
        return GAIN * self.weight, GAIN * self.bias

    def logits(self, pooled: Tensor) -> Tensor:
        """From [clips, layers, width] to logits, or to standardised numbers."""
        mixed = (pooled * (GAIN * self.layer_weights).softmax(dim=0)[:, None]).sum(dim=1)
        return F.linear(mixed, *self._affine())

    def forward(self, encoded: Encoded) -> ClassifierOutput:
        logits = self.logits(torch.stack([encoded.pooled(layer.float()) for layer in encoded.layers], dim=1))
        true = encoded.batch.extras[TARGET]
        if self._chooses_one:
            losses = F.cross_entropy(logits, true, reduction="none", label_smoothing=LABEL_SMOOTHING)
            return ClassifierOutput(losses, logits.argmax(dim=1) == true.argmax(dim=1))
        loss = F.binary_cross_entropy_with_logits if self.target.kind == "tags" else F.mse_loss
        return ClassifierOutput(loss(logits, true, reduction="none").mean(dim=1), None)

    def summed(
        self, output: ClassifierOutput, counts: Tensor, criterion: CriterionOptions
    ) -> tuple[Tensor, dict[str, Tensor]]:
        log = {} if output.is_correct is None else {"correct": (output.is_correct * counts).sum()}
        return (output.loss * counts).sum(), log

    @staticmethod
    def ratios(totals: Mapping[str, float]) -> Ratios:
        return {"accuracy/target": (totals["correct"], totals["sample_size"])} if "correct" in totals else {}

    @property
    def metric_names(self) -> list[str]:
        return ["accuracy/target"] if self._chooses_one else []

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        return 0  # once for a clip, which is next to nothing

    def plain_weights(self) -> dict[str, Tensor]:
        """Without the gain, and giving numbers in their own units."""
        means, deviations = torch.tensor(self.target.means), torch.tensor(self.target.deviations)
        weight, bias = self._affine()
        return {
            "layer_weights": GAIN * self.layer_weights,
            "weight": weight * deviations[:, None],
            "bias": bias * deviations + means,
        }

    def values(self, pooled: Tensor) -> Tensor:
        """Logits, or numbers in their own units."""
        return self.logits(pooled) * pooled.new_tensor(self.target.deviations) + pooled.new_tensor(self.target.means)

    def answers(self, layers: Sequence[Tensor]) -> Tensor:
        values = self.values(torch.stack([layer.mean(dim=1) for layer in layers], dim=1))
        if self._chooses_one:
            return values.softmax(dim=1)
        return values.sigmoid() if self.target.kind == "tags" else values


_BASS_OCTAVES, _REGISTERS, _MODES = 3, 2, 2
_ENERGY_FLOOR = 1e-2  # as a share of the clip's mean energy; it gives silence an even profile
_PROFILE_SCALE = 5.0  # which gives the profiles a deviation near 1
_PROFILE_GAIN, _PROFILE_WEIGHT = 5.0, 5.0


@register_head("key_classifier")
class KeyClassifierHead(ClassifierHead):
    """The key of a clip: learnt templates, turned to each tonic, on pitch-class profiles that the head reads off.

    A few songs are enough for it, because all twelve tonics share its templates, and because a second loss ties its
    profiles of the bass and the treble to the CQT at every frame. It is still linear in the layers' means.
    """

    kinds = ("key",)
    degrees: Tensor

    def _build(self, setup: HeadSetup) -> None:
        framing = setup.family.framing
        self.transform = ConstantQ(24 * OCTAVES, framing.sample_rate_hz, framing.hop_samples)
        self.weight = nn.Parameter(torch.zeros(_REGISTERS * 12, setup.family.width))
        self.bias = nn.Parameter(torch.zeros(_REGISTERS * 12))
        self.templates = nn.Parameter(torch.zeros(_MODES, _REGISTERS, 12))
        self.mode_bias = nn.Parameter(torch.zeros(_MODES))
        self.register_buffer("degrees", (torch.arange(12) - torch.arange(12)[:, None]) % 12, persistent=False)

    def _affine(self) -> tuple[Tensor, Tensor]:
        turned = GAIN * self.templates[:, :, self.degrees].transpose(1, 2).reshape(_MODES * 12, _REGISTERS * 12)
        bias = _PROFILE_GAIN * turned @ self.bias + GAIN * self.mode_bias.repeat_interleave(12)
        return _PROFILE_GAIN * turned @ self.weight, bias

    def profiles(self, waveform: Tensor, encoded: Encoded) -> Tensor:
        """Return the target [clips, frames, registers × 12]: the root of each pitch class's share, centred."""
        energy = self.transform(waveform.float())[:, : encoded.layers[0].shape[1], ::2].square()
        energy = energy / (encoded.pooled(energy).mean(dim=1)[:, None, None] + 1e-12)
        octaves = energy.unflatten(2, (OCTAVES, 12)).split([_BASS_OCTAVES, OCTAVES - _BASS_OCTAVES], dim=2)
        roots = F.normalize(torch.stack([own.sum(dim=2) for own in octaves], dim=2) + _ENERGY_FLOOR, p=1, dim=3).sqrt()
        return _PROFILE_SCALE * (roots - roots.mean(dim=3, keepdim=True)).flatten(2)

    def forward(self, encoded: Encoded) -> ClassifierOutput:
        shares = (GAIN * self.layer_weights).softmax(dim=0).unbind()
        mixed = sum((share * layer.float() for share, layer in zip(shares, encoded.layers)), shares[0].new_zeros(()))
        errors = _PROFILE_GAIN * F.linear(mixed, self.weight, self.bias) - self.profiles(encoded.batch.source, encoded)
        output = super().forward(encoded)
        return output._replace(loss=output.loss + _PROFILE_WEIGHT * encoded.mean(errors.square().mean(dim=2)))

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        return frames * self.weight.numel()


# Beats and segments: dilated convolutions over time, on a learnt mix of all layers.

_KERNEL, _DROPOUT = 5, 0.15
_TOLERANCE_SECONDS = 0.02  # a beat may be predicted this far from its annotation, and at least one step
_BEAT_WEIGHTS = (5.0, 10.0)  # of a beat and a downbeat, against a step without one


class TimedOutput(NamedTuple):
    loss: Tensor  # [clips]
    hits: Tensor | None = None  # for segments, the steps that are right and those that are labelled: [2, clips]


class TimedHead(TaskHead):
    can_be_captured = False
    channels: int
    reach_seconds: float  # of its convolutions, on each side

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__(setup)
        self.grid = Grid.of(setup.family.framing, self.target.kind)
        depth = math.ceil(math.log2(self.reach_seconds * setup.family.framing.rate_hz / (_KERNEL // 2)))
        self.entrance = nn.Linear(setup.family.width, self.channels)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(self.channels, self.channels, _KERNEL, padding=2**n * (_KERNEL // 2), dilation=2**n)
            for n in range(depth)
        )
        self.dropout = Dropout(_DROPOUT)
        self.output = nn.Linear(self.channels, self.grid.steps_per_frame * len(self.target.outputs))
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.div_(GAIN)
            for parameter in self.output.parameters():
                parameter.zero_()

    @property
    def rate_hz(self) -> float:
        """The number of steps in a second."""
        return self.grid.rate_hz

    @property
    def first_seconds(self) -> float:
        """The time of the first step."""
        return self.grid.first_seconds

    def mixed(self, layers: Sequence[Tensor]) -> Tensor:
        """Reduce the layers to [clips, frames, channels]. Each frame depends only on itself."""
        shares = (GAIN * self.layer_weights).softmax(dim=0).unbind()
        scaled = (share * F.layer_norm(layer.float(), layer.shape[-1:]) for share, layer in zip(shares, layers))
        return GAIN * self.entrance(self.dropout(sum(scaled, shares[0].new_zeros(()))))

    def logits(self, x: Tensor, frames: Tensor | None = None) -> Tensor:
        """From the result of `mixed` to [clips, steps, outputs]. Frames past a clip's `frames` have no effect."""
        for convolution in self.convolutions:
            active = self.dropout(F.gelu(F.layer_norm(x, x.shape[-1:])))
            if frames is not None:
                active = torch.where(within(frames, x.shape[1])[..., None], active, 0)
            x = x + GAIN * convolution(active.transpose(1, 2)).transpose(1, 2)
        outputs = GAIN * self.output(F.layer_norm(x, x.shape[-1:]))
        return outputs.reshape(x.shape[0], -1, len(self.target.outputs))

    def probabilities(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def answers(self, layers: Sequence[Tensor]) -> Tensor:
        return self.probabilities(self.logits(self.mixed(layers)))

    def _logits_and_labels(self, encoded: Encoded) -> tuple[Tensor, Tensor]:
        """Return the logits, and the batch's labels [clips, ..., steps] for as many steps."""
        logits, labels = self.logits(self.mixed(encoded.layers), encoded.frames), encoded.batch.extras[TARGET]
        return logits, F.pad(labels, (0, logits.shape[1] - labels.shape[-1]), value=UNLABELLED)

    def summed(
        self, output: TimedOutput, counts: Tensor, criterion: CriterionOptions
    ) -> tuple[Tensor, dict[str, Tensor]]:
        log = {} if output.hits is None else dict(zip(("right_steps", "steps"), (output.hits * counts).sum(dim=1)))
        return (output.loss * counts).sum(), log

    @property
    def metric_names(self) -> list[str]:
        return []

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        return frames * sum(parameter.numel() for parameter in self.parameters())


@register_head("beats")
class BeatHead(TimedHead):
    """Its outputs are the beat and, if the annotations have bars, the downbeat."""

    kinds, channels, reach_seconds = ("beats",), 64, 2.5

    def logits(self, x: Tensor, frames: Tensor | None = None) -> Tensor:
        return super().logits(x, frames) - 2  # most steps have no beat

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def forward(self, encoded: Encoded) -> TimedOutput:
        """A beat is scored by the highest logit near it, and the steps near it are not scored as having no beat."""
        logits, labels = self._logits_and_labels(encoded)
        logits, reach = logits.transpose(1, 2), max(1, round(_TOLERANCE_SECONDS * self.rate_hz))

        def nearby(values: Tensor) -> Tensor:
            return F.max_pool1d(values, 2 * reach + 1, 1, reach)

        is_labelled, is_beat = labels != UNLABELLED, (labels == BEAT).float()
        missed = is_beat * F.softplus(-nearby(torch.where(is_labelled, logits, -1e4)))
        invented = (labels == NO_BEAT) * (1 - nearby(is_beat)) * F.softplus(logits)
        losses = sum(weight * own for weight, own in zip(_BEAT_WEIGHTS, missed.sum(dim=2).T)) + invented.sum(dim=(1, 2))
        return TimedOutput(losses / is_labelled[:, 0].sum(dim=1).clamp(min=1))


@register_head("segments")
class SegmentHead(TimedHead):
    kinds, channels, reach_seconds = ("segments",), 128, 1.25

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=2)

    def forward(self, encoded: Encoded) -> TimedOutput:
        logits, labels = self._logits_and_labels(encoded)
        true, steps = labels.long() - 1, (labels != UNLABELLED).sum(dim=1)
        losses = F.cross_entropy(logits.transpose(1, 2), true, ignore_index=-1, reduction="none", label_smoothing=0.05)
        right = (logits.argmax(dim=2) == true).sum(dim=1)
        return TimedOutput(losses.sum(dim=1) / steps.clamp(min=1), torch.stack([right, steps]))

    @staticmethod
    def ratios(totals: Mapping[str, float]) -> Ratios:
        return {"accuracy/target": (totals["right_steps"], totals["steps"])} if "right_steps" in totals else {}

    @property
    def metric_names(self) -> list[str]:
        return ["accuracy/target"]


# The heads that `mert probe --out` saves. They read one layer of a frozen encoder, and are never trained further.


class Probe(TaskHead):
    """One linear layer, or two with a ReLU between them. `shape` has its `layer` and its `hidden` width, or 0."""

    name = "probe"
    mean: Tensor  # of the inputs

    def __init__(self, setup: HeadSetup, shape: Mapping[str, Any], inputs: int) -> None:
        TaskHead.__init__(self, setup)
        del self.layer_weights
        self.depth, hidden, outputs = shape["layer"], shape["hidden"], len(self.target.outputs)
        self.register_buffer("mean", torch.zeros(inputs))
        self.first = nn.Linear(inputs, hidden or outputs)
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(hidden, outputs)) if hidden else nn.Identity()


class ClipProbe(Probe):
    """Its inputs are the layer's mean and deviation over time."""

    def __init__(self, setup: HeadSetup, shape: Mapping[str, Any]) -> None:
        super().__init__(setup, shape, 2 * setup.family.width)

    def answers(self, layers: Sequence[Tensor]) -> Tensor:
        mean = (frames := layers[self.depth]).mean(dim=1)
        deviation = (frames - mean[:, None]).square().mean(dim=1).sqrt()
        values = self.rest(self.first(torch.cat([mean, deviation], dim=1) - self.mean))
        if self.target.kind in ("class", "key"):
            return values.softmax(dim=1)
        return values.sigmoid() if self.target.kind == "tags" else values


class FrameProbe(Probe, TimedHead):
    """It was fitted to the mean of the frames in each step of 1 / `rate_hz`, with `context` steps on each side.

    It answers at every frame, for the step around it.
    """

    floor: Tensor  # of a beat's probability, which a probe's output seldom falls below

    def __init__(self, setup: HeadSetup, shape: Mapping[str, Any]) -> None:
        self._steps, framing = 2 * shape["context"] + 1, setup.family.framing
        super().__init__(setup, shape, self._steps * setup.family.width)
        self.grid, self._step_frames = Grid(framing, 1), max(1, round(framing.rate_hz / shape["rate_hz"]))
        self.register_buffer("floor", torch.zeros(()))

    def mixed(self, layers: Sequence[Tensor]) -> Tensor:
        """Return what each frame adds to the first layer, as part of each step: [clips, frames, steps × outputs]."""
        pairs = zip(self.mean.chunk(self._steps), self.first.weight.chunk(self._steps, dim=1))
        return torch.cat([F.linear(layers[self.depth] - mean, weight) for mean, weight in pairs], dim=2)

    def logits(self, x: Tensor, frames: Tensor | None = None) -> Tensor:
        size, places, parts = self._step_frames, torch.arange(x.shape[1], device=x.device), x.chunk(self._steps, dim=2)
        total, first = self.first.bias * size, -(self._steps * size // 2)
        for shift in range(self._steps * size):
            total = total + parts[shift // size].index_select(1, (places + first + shift).clamp(0, x.shape[1] - 1))
        return self.rest(total / size)

    def probabilities(self, logits: Tensor) -> Tensor:
        if self.target.kind != "beats":
            return logits.softmax(dim=2)
        return ((logits if isinstance(self.rest, nn.Identity) else logits.sigmoid()) - self.floor).clamp(0, 1)


def probe_head(setup: HeadSetup, shape: Mapping[str, Any]) -> Probe:
    assert setup.target is not None
    return (FrameProbe if setup.target.kind in TIMED_KINDS else ClipProbe)(setup, shape)


def head_of(checkpoint: Checkpoint) -> TaskHead | None:
    """Return the head of a fine-tuned model, in eval mode, or None for any other model."""
    if not (stored := checkpoint.task_state.get(TARGET)):
        return None
    family = family_of(checkpoint.model, checkpoint.task.sample_rate)
    setup = HeadSetup(checkpoint.model, checkpoint.task, family, target=Target(**stored))
    with torch.random.fork_rng(devices=[]):
        head: TaskHead
        if shape := checkpoint.task_state.get(PROBE):
            head = probe_head(setup, shape)
        else:
            head = next(k for k in (ClassifierHead, KeyClassifierHead, BeatHead, SegmentHead) if k.is_enabled(setup))(
                setup
            )
    if not shape and head.prefix() + "layer_weights" not in checkpoint.weights:
        return None
    head.load_state_dict({name: checkpoint.weights[head.prefix() + name] for name in head.state_dict()})
    return head.requires_grad_(False).eval()

"""What a head is. The model, the criterion, validation and the resume check loop over heads, and name none."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config import fields
from mert_plugin.config.fields import option
from mert_plugin.config.model import ModelOptions, differences
from mert_plugin.config.sections import CriterionOptions
from mert_plugin.config.task import LabelSet, TaskOptions
from mert_plugin.core.errors import UserError, listed, suggestion
from mert_plugin.data.batches import Batch, Mask, UpdateChoices
from mert_plugin.data.targets import Target
from mert_plugin.dsp.framing import within
from mert_plugin.encoders import Family
from mert_plugin.encoders.checkpoints.format import Checkpoint
from mert_plugin.encoders.layers import autocast_dtype

# What the heads get from the encoder, and the means over frames that their losses need.


class Encoded:
    """Each mean is for every clip, [clips], or one for all clips, [1], where they weigh the same."""

    def __init__(self, batch: Batch, features: Tensor, layers: list[Tensor], frames: Tensor | None) -> None:
        self.batch = batch
        self.product_dtype = autocast_dtype(layers[-1])  # in which the encoder computed its matrix products
        self.features = features  # of the front end, [clips, frames, channels]
        self.layers = layers  # the first layer's input, then each layer's output: [clips, frames, width]
        self.frames = frames  # the length of each clip; None if no clip is padded
        self._shared: dict[Hashable, Tensor] = {}

    @property
    def mask(self) -> Mask:
        assert self.batch.mask is not None, "Only pretraining masks its input."
        return self.batch.mask

    @property
    def is_uniform(self) -> bool:
        return self.batch.mask is not None and self.batch.mask.masked.is_uniform

    def shared(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """A target that several heads need is computed once."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def at_masked(self, values: Tensor) -> Tensor:
        """From [clips, frames, ...] to [masked places, ...]."""
        return values.flatten(0, 1).index_select(0, self.mask.masked.places)

    def mean(self, losses: Tensor) -> Tensor:
        """The mean of `losses` [clips, frames] over all frames, masked or not."""
        if self.is_uniform:
            return losses.mean()[None]
        if self.frames is None:
            return losses.mean(dim=1)
        return (losses * within(self.frames, losses.shape[1])).sum(dim=1) / self.frames

    def masked_mean(self, losses: Tensor) -> Tensor:
        """The mean of `losses` [masked places] over the masked frames."""
        if self.is_uniform:
            return losses.mean()[None]
        masked = self.mask.masked
        clips = masked.places // self.mask.is_masked.shape[1]
        sums = losses.new_zeros(len(masked.counts)).index_add(0, clips, losses * masked.weights)
        return sums / masked.counts.clamp(min=1)

    def masked_squared_error(self, predicted: Tensor, target: Tensor) -> Tensor:
        """The mean squared error between `predicted` [masked places, bins] and `target` [clips, frames, bins]."""
        if self.is_uniform:
            return F.mse_loss(predicted, self.at_masked(target))[None]
        return self.masked_mean((predicted - self.at_masked(target)).square().mean(dim=1))

    def pooled(self, states: Tensor) -> Tensor:
        """The mean over time: from [clips, frames, width] to [clips, width]."""
        if self.frames is None:
            return states.sum(dim=1) / states.shape[1]
        return (states * within(self.frames, states.shape[1])[..., None]).sum(dim=1) / self.frames[:, None]


HEADS = "loss_heads"  # the model's attribute, and so the start of each head's tensor names
START_ANEW = "start a new run in another folder (task.run_dir), with checkpoint.finetune_from_model to keep what fits"
Ratios = dict[str, tuple[float, float]]  # by logged name, a sum and the count that it is divided by


@dataclass
class HeadOptions(fields.Options):
    """The options under `model.heads.NAME`. A head adds its own in a subclass."""

    weight: float = option(1.0, "the weight of the head's loss", least=0)
    layer: int = option(-1, "the layer that the head reads: 0 is the first layer's input, -1 the output", least=-1)


@dataclass(frozen=True)
class HeadSetup:
    """What a head may draw on when it is built."""

    model: ModelOptions
    task: TaskOptions
    family: Family  # which has the encoder's `width`, `layers` and `framing`
    file_label_sets: Mapping[str, LabelSet] = field(default_factory=dict)
    target: Target | None = None  # what a fine-tuning learns


class Monitor:
    """Gathers what a head's sums do not show, over one validation."""

    def add(self, output: Any, batch: Batch) -> None:
        """`output` is the head's own, for a `batch` whose mask is on the host."""

    def scalars(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Called on all ranks together."""
        return {}

    def figures(self, scalars: Mapping[str, float]) -> dict[str, Any]:
        """Matplotlib figures for TensorBoard, by name. Called on rank 0, with all of the validation's `scalars`."""
        return {}


class Head(nn.Module):
    """A training objective. A subclass needs only `forward`, and usually some parameters."""

    name: ClassVar[str]
    Options: ClassVar[type[HeadOptions]] = HeadOptions
    weight_options: ClassVar[tuple[str, ...]] = ()  # those that give its weights their shape or their meaning
    has_flat_options: ClassVar[bool] = False  # whether they lie directly under `model`, as in the original MERT
    enabled_by: ClassVar[str | None] = None  # the flat option that turns it on
    needs_pairs: ClassVar[bool] = False  # whether every second crop should come from the track of the one before it
    compares_clips: ClassVar[bool] = False  # whether a clip's loss depends on the others in its micro-batch
    can_be_captured: ClassVar[bool] = True  # whether `forward` is one graph that never reads a value on the host
    label_sets: Sequence[LabelSet] = ()  # whose dictionaries and teachers a checkpoint records

    def __init__(self, setup: HeadSetup) -> None:
        super().__init__()
        self.options: Any = self.options_in(setup.model)

    def forward(self, encoded: Encoded) -> Any:
        """The mean loss of each clip, [clips]. It runs outside autocast, and must not read values on the host."""
        raise NotImplementedError

    # Its options.

    @classmethod
    def is_enabled(cls, setup: HeadSetup) -> bool:
        return bool(getattr(setup.model, cls.enabled_by)) if cls.enabled_by else cls.name in setup.model.named_heads

    @classmethod
    def options_in(cls, model: ModelOptions) -> HeadOptions:
        given, prefix = model.named_heads.get(cls.name, {}), f"model.heads.{cls.name}"
        known = [each.name for each in dataclasses.fields(cls.Options)]
        for key in given.keys() - set(known):
            hint = suggestion(key, known) or f" It has {listed(known, 12)}."
            raise UserError(f"{prefix}.{key} is not an option of the head {cls.name}.{hint}")
        options = cls.Options.of(given, prefix)
        if options.layer > model.encoder_layers:
            raise UserError(f"{prefix}.layer must be at most model.encoder_layers={model.encoder_layers}.")
        return options

    # Its loss and its logged names.

    def loss_weight(self, criterion: CriterionOptions) -> float:
        return float(self.options.weight)

    def summed(self, output: Any, counts: Tensor, criterion: CriterionOptions) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted loss and the sums for the log. Each clip weighs as much as its `counts` of the sample size."""
        total = (counts * output).sum()
        return self.loss_weight(criterion) * total, {f"loss/{self.name}": total.detach()}

    @staticmethod
    def ratios(totals: Mapping[str, float]) -> Ratios:
        """What to log from the sums of `summed`, besides the `loss/` entries, which the criterion divides itself."""
        return {}

    @property
    def metric_names(self) -> list[str]:
        """All that it adds to a validation."""
        return [f"loss/{self.name}"]

    def monitor(self) -> Monitor:
        return Monitor()

    # Its part in an update.

    def choose(self, rng: np.random.Generator, choices: UpdateChoices) -> UpdateChoices:
        """`choices`, with what the head draws once for all passes and ranks of an update."""
        return choices

    def idle_parameters(self, choices: UpdateChoices) -> list[nn.Parameter]:
        """The parameters that get no gradient in an update with `choices`."""
        return []

    def products(self, frames: int, masked_frames: int, choices: UpdateChoices) -> int:
        """Its multiplications by weights in a forward pass over so many frames."""
        return frames * sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    # Its stored weights.

    @property
    def identities(self) -> dict[str, Any]:
        """Digests of what it reads from outside the corpus, by description. All ranks must agree on them."""
        return {}

    @classmethod
    def changes(cls, stored: Checkpoint, run: Checkpoint) -> list[str]:
        """The options that keep `run` from resuming this head's weights, one phrase for each."""
        if cls.enabled_by and not (getattr(stored.model, cls.enabled_by) and getattr(run.model, cls.enabled_by)):
            return differences(stored.model, run.model, [cls.enabled_by])
        if cls.has_flat_options:
            return differences(stored.model, run.model, cls.weight_options)
        prefix, (was_on, is_on) = f"model.heads.{cls.name}", (cls.name in c.model.named_heads for c in (stored, run))
        if was_on != is_on:
            return [f"{prefix} was {'on, now off' if was_on else 'off, now on'}"]
        then, now = (vars(cls.options_in(side.model)) for side in (stored, run))
        keys = ("layer", *cls.weight_options)
        return [f"{prefix}.{key} was {then[key]}, now {now[key]}" for key in keys if then[key] != now[key]]

    def for_resume(self, stored: Checkpoint, run: Checkpoint) -> Checkpoint:
        """`stored`, fitted to this head. Raises `UserError` if its weights mean something else by now."""
        return stored

    def for_warm_start(self, offered: dict[str, Tensor], stored: Checkpoint, run: Checkpoint) -> list[str]:
        """Adapt or remove this head's tensors among those `offered`, in place. Returns remarks for the log."""
        return []

    @classmethod
    def prefix(cls) -> str:
        """The start of its tensors' names in the model."""
        return f"{HEADS}.{cls.name}."


# The heads by name.

H = TypeVar("H", bound=type[Head])

REGISTERED: dict[str, type[Head]] = {}


def register_head(name: str) -> Callable[[H], H]:
    """Offer a head as `model.heads.NAME`. Its loss is logged as `loss/NAME`."""

    def register(head: H) -> H:
        if not name.isidentifier() or REGISTERED.setdefault(name, head) is not head:
            raise UserError(f"Give the head {head.__name__} an unused name of letters, digits and _, not {name!r}.")
        head.name = name
        return head

    return register


def build_heads(setup: HeadSetup) -> dict[str, Head]:
    """The heads that the options turn on: first those with flat options, then the others by name."""
    named = [name for name, head in REGISTERED.items() if not head.has_flat_options]
    for name in setup.model.named_heads.keys() - set(named):
        if name in REGISTERED:
            switch = f", such as model.{REGISTERED[name].enabled_by}" if REGISTERED[name].enabled_by else ""
            raise UserError(f"Remove model.heads.{name}: that head has options directly under `model`{switch}.")
        raise UserError(
            f"model.heads.{name} is not a registered head.{suggestion(name, named)} For a head of your own, name its "
            "folder in common.user_dir, and import it in that folder's __init__.py."
        )
    names = [*(name for name in REGISTERED if name not in named), *sorted(named)]
    return {name: REGISTERED[name](setup) for name in names if REGISTERED[name].is_enabled(setup)}

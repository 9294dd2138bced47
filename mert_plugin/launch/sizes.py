"""What only a run's real model can tell. It is built on the meta device, where tensors take no memory.

torch is imported only when a model is asked, so that `--help` and a mistyped option are answered at once.
"""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from mert_plugin.config.run import RunConfig
from mert_plugin.config.task import CLASSIFIER, SPECIAL_ROWS, LabelSet
from mert_plugin.core.commands import import_user_dir
from mert_plugin.core.errors import UserError

if TYPE_CHECKING:
    from mert_plugin.data.corpus import Corpus

T = TypeVar("T")

_USUAL_CODES = 1024  # of label files that are not there yet
_USUAL_CROP_SECONDS = 10  # where the config sets none
_PROCESS_BYTES = 0.42e9  # Python, torch and fairseq on a CPU; about the same for a CUDA context
_ALLOCATOR_OVERHEAD = 1.15


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    flops_per_audio_second: float  # of training
    fp32_clip_bytes: int  # the activations of one crop
    half_clip_bytes: int  # the same under mixed precision
    frozen_parameters: int = 0  # among `parameters`

    def weight_bytes(self, run: RunConfig, world_size: int) -> float:
        """The weights of one process, with their gradients and their optimiser state."""
        away = 1 - 1 / world_size
        frozen = 4 - 4 * away * (run.task.strategy == "fsdp")
        trained = 16 - {"ddp": 0, "zero": 8, "fsdp": 16}[run.task.strategy] * away
        return frozen * self.frozen_parameters + trained * (self.parameters - self.frozen_parameters)

    def memory_bytes(self, run: RunConfig, clips: int, precision: str, world_size: int) -> float:
        """An estimate for one process, in a pass of so many `clips`."""
        copies = (2 * (precision != "fp32") + 4 * run.ema.store_ema) * self.parameters
        clip_bytes = self.fp32_clip_bytes if precision == "fp32" else self.half_clip_bytes
        return _PROCESS_BYTES + self.weight_bytes(run, world_size) + copies + _ALLOCATOR_OVERHEAD * clips * clip_bytes


def model_size(run: RunConfig, corpus: "Corpus | None" = None) -> ModelSize | None:
    """The model's size, or None if it cannot be built here. Raises `UserError` if the model refuses its options.

    Without the `corpus`, its label sets are taken to have the usual number of codes.
    """
    rows = {label: _dictionary_rows(corpus, label) for label in run.task.file_labels}
    label_sets = {label: LabelSet(label, run.task.label_rate, ("",) * count) for label, count in rows.items()}
    return _with_user_code(run, lambda: _measure(run, label_sets))


def adaptation(run: RunConfig) -> dict[str, Any]:
    """The options that the run takes from the model that it starts from. The checks before a start report faults."""
    from mert_plugin.training import transfer

    with suppress(UserError):
        return _with_user_code(run, lambda: transfer.adaptation(run, transfer.stored_options(run))) or {}
    return {}


def check_warm_start(run: RunConfig) -> None:
    """Refuse weights that the run cannot start from. Of those on the hub, only the config is fetched."""
    import torch

    from mert_plugin.encoders.checkpoints.sources import read_outline
    from mert_plugin.encoders.family import Backbone
    from mert_plugin.training import transfer

    def check() -> None:
        transfer.adaptation(run, transfer.stored_options(run))
        stored = read_outline(str(run.init_from))
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            if not stored.weights:
                stored.weights = Backbone(stored.model, stored.task.sample_rate).state_dict()
            if run.config["model"]["_name"] == "mert":
                transfer.require_shared_layers(
                    stored, run.model, Backbone(run.model, run.task.sample_rate).state_dict()
                )

    _with_user_code(run, check)


def _with_user_code(run: RunConfig, ask: Callable[[], T]) -> T | None:
    """None if a user's own code fails here: it may need the nodes' GPUs, or real tensors. The run itself will tell."""
    try:
        with redirect_stdout(sys.stderr):  # that code may print, and a plan may be JSON
            import_user_dir(run.user_dir)
            return ask()
    except Exception as error:
        if isinstance(error, UserError) or run.user_dir is None:
            raise
        return None


def _measure(run: RunConfig, label_sets: dict[str, LabelSet]) -> ModelSize | None:
    import numpy as np
    import torch

    from mert_plugin.data.batches import Batch, Mask, UpdateChoices
    from mert_plugin.encoders.family import Backbone, family_of, train_low_rank
    from mert_plugin.models.pretrainer import Pretrainer

    family_of(run.model, run.task.sample_rate).check(run.users_keys)
    if (name := run.config["model"]["_name"]) not in ("mert", CLASSIFIER):
        return None
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        if name == CLASSIFIER:  # without its head, which is small
            (model := Backbone(run.model, run.task.sample_rate)).freeze_lower_layers()
            train_low_rank(model)
        else:
            model = Pretrainer(run.model, run.task, label_sets)
    family, samples = model.family, run.task.max_sample_size or _USUAL_CROP_SECONDS * run.task.sample_rate
    flops = 6.0 * family.products(samples, model.framing.frames(samples), family.layers)
    if isinstance(model, Pretrainer):
        samples = max(samples, model.corruption.shortest_samples)
        mask = Mask.of(model.corruption.mask(np.random.default_rng(0), 1, model.framing.frames(samples)))
        flops = model.flops(Batch.of(torch.empty(1, samples, device="meta"), mask=mask), UpdateChoices())
    return ModelSize(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        frozen_parameters=sum(each.numel() for each in model.parameters() if not each.requires_grad),
        flops_per_audio_second=flops * run.task.sample_rate / samples,
        fp32_clip_bytes=family.activation_bytes(samples, 4),
        half_clip_bytes=family.activation_bytes(samples, 2),
    )


def _dictionary_rows(corpus: "Corpus | None", label: str) -> int:
    with suppress(UserError):  # the run itself reports a bad dictionary
        if corpus:
            return len(corpus.labels.dictionary(label))
    return SPECIAL_ROWS + _USUAL_CODES

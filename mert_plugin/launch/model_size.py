"""Builds a run's model on the meta device, where tensors take no memory, and asks it for its size.

As a program, it reads the pickled name and arguments of one of its functions from its standard input, and prints the
answer as JSON.
"""

import json
import pickle
import sys
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch

from mert_plugin.config.run import RunConfig
from mert_plugin.config.task import CLASSIFIER, LabelSet
from mert_plugin.core.commands import import_user_dir
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Batch, Mask, UpdateChoices
from mert_plugin.encoders import family_of
from mert_plugin.encoders.checkpoints.sources import read_outline
from mert_plugin.encoders.family import Backbone, train_low_rank
from mert_plugin.models.pretrainer import Pretrainer
from mert_plugin.training import transfer
from mert_plugin.training.transfer import require_shared_layers


def measure(run: RunConfig, label_rows: dict[str, int], crop_samples: int) -> dict[str, Any]:
    """The fields of `ModelSize`. Empty for another model class."""
    family_of(run.model, run.task.sample_rate).check(run.users_keys)
    if (name := run.config["model"]["_name"]) not in ("mert", CLASSIFIER):
        return {}
    sets = {label: LabelSet(label, run.task.label_rate, ("",) * rows) for label, rows in label_rows.items()}
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        if name == CLASSIFIER:  # without its head, which is small
            (model := Backbone(run.model, run.task.sample_rate)).freeze_lower_layers()
            train_low_rank(model)
        else:
            model = Pretrainer(run.model, run.task, sets)
    family, samples = model.family, crop_samples
    flops = 6.0 * family.products(samples, model.framing.frames(samples), family.layers)
    if isinstance(model, Pretrainer):
        samples = max(crop_samples, model.corruption.shortest_samples)
        mask = Mask.of(model.corruption.mask(np.random.default_rng(0), 1, model.framing.frames(samples)))
        flops = model.flops(Batch.of(torch.empty(1, samples, device="meta"), mask=mask), UpdateChoices())
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "frozen_parameters": sum(each.numel() for each in model.parameters() if not each.requires_grad),
        "flops_per_audio_second": flops * run.task.sample_rate / samples,
        "fp32_clip_bytes": family.activation_bytes(samples, 4),
        "half_clip_bytes": family.activation_bytes(samples, 2),
    }


def adaptation(run: RunConfig) -> dict[str, Any]:
    return transfer.adaptation(run, transfer.stored_options(run))


def check_warm_start(run: RunConfig) -> dict[str, Any]:
    """Refuse weights that the run cannot start from. Those on the hub are judged by their config, and not fetched."""
    adaptation(run)
    stored = read_outline(str(run.init_from))
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        if not stored.weights:
            stored.weights = Backbone(stored.model, stored.task.sample_rate).state_dict()
        if run.config["model"]["_name"] == "mert":
            require_shared_layers(stored, run.model, Backbone(run.model, run.task.sample_rate).state_dict())
    return {}


if __name__ == "__main__":
    function, *question = pickle.load(sys.stdin.buffer)
    with redirect_stdout(sys.stderr):  # a user's code may print
        try:
            import_user_dir(question[0].user_dir)
            answer = globals()[function](*question)
        except UserError as error:
            answer = {"error": str(error)}
    print(json.dumps(answer))

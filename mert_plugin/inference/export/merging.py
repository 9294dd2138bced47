"""The weighted average of models that share a parent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mert_plugin.checkpoints.format import LINEAGE, TARGET, Checkpoint, lineage_of
from mert_plugin.config.options.changes import differences
from mert_plugin.config.options.task import TaskOptions
from mert_plugin.encoders import family_of
from mert_plugin.encoders.loading import encoder_of, subclass_name
from mert_plugin.errors import UserError

LEAST_SIMILARITY = 0.1  # of two models' matrices; that of models from different seeds is about 0


def _similarity(one: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    names = (name for name, tensor in one.items() if name.startswith("encoder.layers.") and tensor.ndim == 2)
    return float(torch.stack([torch.cosine_similarity(one[n].flatten(), other[n].flatten(), 0) for n in names]).mean())


def _require_same_encoder(first: Checkpoint, other: Checkpoint) -> None:
    changes = differences(first.model, other.model, family_of(first.model, first.task.sample_rate).weight_options)
    if (first.task.sample_rate, first.task.normalize) != (other.task.sample_rate, other.task.normalize):
        changes.append("they differ in the sample rate or the normalisation of their input")
    if changes:
        raise UserError(
            f"{other.source} does not fit {first.source}: {'; '.join(changes)}. Merge models of one parent."
        )
    if subclass_name(other) or TARGET in other.task_state:
        raise UserError(f"{other.source} has parts that an average would lose. Merge pretrained encoders.")


def merged(models: Sequence[Checkpoint], shares: Sequence[float]) -> Checkpoint:
    """Average the encoders, with their batch statistics. `shares` sum to 1."""
    first = models[0]
    for model in models:
        _require_same_encoder(first, model)
    origin = encoder_of(first).state_dict()
    weights = {name: shares[0] * t if t.is_floating_point() else t for name, t in origin.items()}
    for model, share in zip(models[1:], shares[1:]):
        own = encoder_of(model).state_dict()
        if own.keys() != origin.keys() or not _similarity(origin, own) >= LEAST_SIMILARITY:
            raise UserError(
                f"{model.source} and {first.source} share no parent, so their average would be useless. Merge models "
                "that were continued from one, with --init-from."
            )
        for name in (name for name, tensor in own.items() if tensor.is_floating_point()):
            weights[name] += share * own[name]
    task = TaskOptions(labels=[], sample_rate=first.task.sample_rate, normalize=first.task.normalize)
    source = " + ".join(model.source for model in models)
    return Checkpoint(source, first.model, task, weights, attachments={LINEAGE: lineage_of(*models)})

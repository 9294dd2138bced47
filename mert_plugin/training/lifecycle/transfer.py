"""Adapt stored weights to a run's model, for a warm start or a resume."""

import shlex
from collections.abc import Iterable, Mapping

from torch import Tensor

from mert_plugin.checkpoints.format import Checkpoint
from mert_plugin.config.options.changes import differences, overrides_back
from mert_plugin.config.options.model import ModelOptions
from mert_plugin.encoders import family_of
from mert_plugin.errors import UserError, listed
from mert_plugin.models.heads.base import START_ANEW, Head
from mert_plugin.models.heads.registry import REGISTERED


def _encoder_options(run: Checkpoint) -> tuple[str, ...]:
    return family_of(run.model, run.task.sample_rate).weight_options


def _encoder_changes(stored: Checkpoint, run: Checkpoint) -> list[str]:
    values = ((name, getattr(stored.task, name), getattr(run.task, name)) for name in ("sample_rate", "normalize"))
    audio = [f"task.{name} was {then}, now {now}" for name, then, now in values if then != now]
    return differences(stored.model, run.model, _encoder_options(run)) + audio


def fit_for_resume(stored: Checkpoint, run: Checkpoint, heads: Iterable[Head]) -> Checkpoint:
    """Return `stored` adapted to the run's `heads`. Reject a config that no longer matches the weights."""
    changes = _encoder_changes(stored, run)
    changes += dict.fromkeys(change for head in REGISTERED.values() for change in head.changes(stored, run))
    if not changes:
        shapes = [{name: tensor.shape for name, tensor in each.weights.items()} for each in (stored, run)]
        changes = [f"{name} differs" for name in shapes[0] | shapes[1] if shapes[0].get(name) != shapes[1].get(name)]
    if changes:
        raise UserError(
            f"The config no longer fits the weights in {stored.source}: {'; '.join(changes[:12])}. "
            f"Set these back, or {START_ANEW}."
        )
    for head in heads:
        stored = head.for_resume(stored, run)
    return stored


def require_shared_layers(stored: Checkpoint, options: ModelOptions, weights: Mapping[str, Tensor]) -> None:
    """Refuse a warm start that would load no weight matrix of any layer into a model with these `weights`."""
    matrices = ((name, t) for name, t in weights.items() if name.startswith("encoder.layers.") and t.ndim == 2)
    if not any(name in stored.weights and stored.weights[name].shape == t.shape for name, t in matrices):
        raise UserError(
            f"No Transformer weight in {stored.source} fits this model. Give none of its sizes, or these:\n  "
            + shlex.join(overrides_back(stored.model, options, _encoder_options(stored)))
        )


def fit_for_warm_start(
    stored: Checkpoint, run: Checkpoint, heads: Iterable[Head]
) -> tuple[dict[str, Tensor], list[str]]:
    """Return the stored weights that fit the run's model, and a warning for each kind of mismatch."""
    require_shared_layers(stored, run.model, run.weights)
    offered = dict(stored.weights)
    notes = [note for head in heads for note in head.for_warm_start(offered, stored, run)]
    fitting = {name: t for name, t in offered.items() if name in run.weights and t.shape == run.weights[name].shape}
    if changes := _encoder_changes(stored, run):
        notes.append(f"The encoder differs from the stored one: {'; '.join(changes)}.")
    if missing := [name for name in run.weights if name not in fitting and ".teachers." not in name]:
        notes.append(f"Not loaded, so left at their initial values: {listed(missing, 12)}.")
    if unused := [name for name in offered if name not in run.weights and ".teachers." not in name]:
        notes.append(f"In the checkpoint, but unused by this model: {listed(unused, 12)}.")
    return fitting, notes

"""Fitting stored weights and options to a run, for a warm start or a resume."""

import logging
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from mert_plugin.config.checkpoint_folder import checkpoint_file, resume_sources
from mert_plugin.config.model import ModelOptions, differences, differing, overrides_back
from mert_plugin.config.presets import Config
from mert_plugin.config.run import ADAPTED_RATE_SHARE, PLAYBACK_OPTIONS, RunConfig, with_batch_for, with_begun_recipe
from mert_plugin.config.support import HEADS_PREFIX
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError, listed
from mert_plugin.encoders import family_of
from mert_plugin.encoders.checkpoints.format import Checkpoint, read_checkpoint
from mert_plugin.encoders.checkpoints.sources import read_outline
from mert_plugin.models.heads.base import REGISTERED, START_ANEW, Head
from mert_plugin.training.distributed import World

logger = logging.getLogger(__name__)


# Adapt stored weights to a run's model, for a warm start or a resume.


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


# A run keeps the batch, heads, augmentation and input with which it began, even if its preset has changed since.
# A run that starts from a trained model takes that model's encoder.

_MERT_FAST = {"conformer", "mel_cnn"}  # each of its presets can train either
_KEPT = {
    "task": (*PLAYBACK_OPTIONS, "layerdrop_per_update"),
    "model": ("audio_chroma_loss", "audio_register_loss", "mel_floor"),
}


class _Stored(NamedTuple):
    config: Config
    task: TaskOptions
    model: ModelOptions


def with_its_own_recipe(run: RunConfig, world: World) -> RunConfig:
    """`run` with its batch for `world`, and with the values of the checkpoint that it resumes unless the user gives
    others.
    """
    stored = world.on_first(lambda: stored_options(run))
    run, begun = with_begun_recipe(run, stored.config if stored else None)
    run, adapting = run.adapted(world.on_first(lambda: adaptation(run, stored)))
    run, notes = with_batch_for(run, world.size, stored.config if stored else None)
    for note in [*begun, *adapting, *notes]:
        logger.info(note)
    if stored is None:
        return run
    kept = []
    for section, names in _KEPT.items():
        for name in names:
            then, key = getattr(getattr(stored, section), name), f"{section}.{name}"
            if key not in run.users_keys and then != getattr(getattr(run, section), name):
                run.config[section][name] = then
                kept.append(f"{key}={then}")
    then, now = stored.model.named_heads, run.model.named_heads
    users = {key.removeprefix(HEADS_PREFIX).partition(".")[0] for key in run.users_keys if key.startswith(HEADS_PREFIX)}
    for name in () if "model.heads" in run.users_keys else sorted({*then, *now} - users):
        if then.get(name) != now.get(name):
            run.config["model"]["heads"] = {**(run.config["model"].get("heads") or {}), name: then.get(name)}
            kept.append(f"{HEADS_PREFIX}{name}" + "=null" * (name not in then))
    if kept:
        logger.info("The run keeps the options with which it began: %s.", listed(kept, 12))
    return run.with_config(run.config) if kept else run


def adaptation(run: RunConfig, stored: _Stored | None) -> dict[str, Any]:
    """The options, by dotted key, that a warm start takes from its source, and that it keeps when it resumes."""
    source: Checkpoint | _Stored
    if stored:
        if not (parent := (stored.config.get("checkpoint") or {}).get("finetune_from_model")):
            return {}
        source, rate = stored, stored.config["optimization"]["lr"]
        values = {"checkpoint.finetune_from_model": parent}
    elif run.init_from:
        source, values = read_outline(run.init_from), {}
        rate = [float(f"{ADAPTED_RATE_SHARE * each:.3g}") for each in run.config["optimization"]["lr"]]
    else:
        return {}
    families = {source.model.audio_extract_type, run.model.audio_extract_type}
    follows = "model.audio_extract_type" not in run.users_keys
    if follows and len(families) > 1 and families != _MERT_FAST:
        raise UserError(
            f"The model to start from has the encoder {source.model.audio_extract_type}, but the preset has "
            f"{run.model.audio_extract_type}. Choose a preset of its own kind; or, to load only the layers that fit, "
            f"give model.audio_extract_type={run.model.audio_extract_type}."
        )
    names = family_of(source.model if follows else run.model, run.task.sample_rate).weight_options
    changed = (key for key, _, _ in differing(source.model, run.model, names))
    values |= {key: getattr(source.model, key.removeprefix("model.")) for key in changed}
    values |= {"task.normalize": source.task.normalize, "optimization.lr": rate}
    given = run.users_keys | ({"optimization.lr"} if "optimizer.lr" in run.users_keys else set())
    return {key: value for key, value in values.items() if key not in given}


def stored_options(run: RunConfig) -> _Stored | None:
    """Faults of the checkpoints are left to the restore that follows."""
    for path in resume_sources(run):
        with suppress(UserError):
            checkpoint = read_checkpoint(checkpoint_file(path))
            return _Stored(checkpoint.config, checkpoint.task, checkpoint.model)
    return None

"""A run keeps the batch, heads, augmentation and input with which it began, even if its preset has changed since.

A run that starts from a trained model takes that model's encoder.
"""

import logging
from contextlib import suppress
from typing import Any, NamedTuple

from mert_plugin.checkpoints.folder import checkpoint_file, resume_sources
from mert_plugin.checkpoints.format import Checkpoint, read_checkpoint
from mert_plugin.checkpoints.sources import read_outline
from mert_plugin.config.batch import with_batch_for
from mert_plugin.config.begun import PLAYBACK_OPTIONS, with_begun_recipe
from mert_plugin.config.options.changes import differing
from mert_plugin.config.options.model import ModelOptions
from mert_plugin.config.options.support import HEADS_PREFIX
from mert_plugin.config.options.task import TaskOptions
from mert_plugin.config.presets import Config
from mert_plugin.config.run import ADAPTED_RATE_SHARE, RunConfig
from mert_plugin.encoders import family_of
from mert_plugin.errors import UserError, listed
from mert_plugin.training.distributed.world import World

logger = logging.getLogger(__name__)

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

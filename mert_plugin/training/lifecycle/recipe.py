"""A run keeps the batch, heads, augmentation and input with which it began, even if its preset has changed since."""

import logging
from contextlib import suppress
from typing import NamedTuple

from mert_plugin.checkpoints.folder import checkpoint_file, resume_sources
from mert_plugin.checkpoints.format import read_checkpoint
from mert_plugin.checkpoints.sources import read_source
from mert_plugin.config.batch import with_batch_for
from mert_plugin.config.options.model import ModelOptions
from mert_plugin.config.options.support import HEADS_PREFIX
from mert_plugin.config.options.task import TaskOptions
from mert_plugin.config.presets import Config
from mert_plugin.config.run import RunConfig
from mert_plugin.errors import UserError, listed
from mert_plugin.training.distributed.world import World

logger = logging.getLogger(__name__)

_KEPT = {
    "task": (
        *("crop_level_db", "random_gain_db", "random_eq_db", "low_pass_prob", "lossy_coding_prob"),
        "layerdrop_per_update",
    ),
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
    stored = world.on_first(lambda: _stored_options(run))
    run, notes = with_batch_for(run, world.size, stored.config if stored else None)
    for note in notes:
        logger.info(note)
    if stored is None:
        return _with_floor_of_warm_start(run, world)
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


def _with_floor_of_warm_start(run: RunConfig, world: World) -> RunConfig:
    """Trained weights keep the spectrum that they were trained on, since its floor changes no tensor's shape."""
    if not (source := run.init_from) or run.model.audio_extract_type != "conformer":
        return run
    is_given = "model.mel_floor" in run.users_keys
    floor = world.on_first(lambda: (run.model if is_given else read_source(source).model).mel_floor)
    if floor == run.model.mel_floor:
        return run
    run.config["model"]["mel_floor"] = floor
    logger.info("The run keeps model.mel_floor=%g of %s.", floor, source)
    return run.with_config(run.config)


def _stored_options(run: RunConfig) -> _Stored | None:
    """Faults of the checkpoints are left to the restore that follows."""
    for path in resume_sources(run):
        with suppress(UserError):
            checkpoint = read_checkpoint(checkpoint_file(path))
            return _Stored(checkpoint.config, checkpoint.task, checkpoint.model)
    return None

"""A run that began under an earlier version of its preset's recipe continues with its own options."""

import copy
import dataclasses

from mert_plugin.config.options.criterion import CriterionOptions
from mert_plugin.config.options.model import ModelOptions
from mert_plugin.config.options.support import HEADS_PREFIX
from mert_plugin.config.options.task import TaskOptions
from mert_plugin.config.presets import Config, merged
from mert_plugin.config.run import RunConfig

PLAYBACK_OPTIONS = ("crop_level_db", "random_gain_db", "random_eq_db", "low_pass_prob", "lossy_coding_prob")
_OF_THE_TASK = (
    *("recipe_version", "labels", "online_teachers", "normalize", "max_sample_size", "min_sample_size"),
    *("transpose_semitones", "whole_semitones", *PLAYBACK_OPTIONS, "batch_world_size", "max_warmup_share"),
)
_OF_FAIRSEQ = {
    "dataset": ("max_tokens", "max_tokens_valid"),
    "distributed_training": ("distributed_world_size",),  # for which that batch is defined
    "optimization": ("max_update", "update_freq", "lr", "clip_norm"),
    "lr_scheduler": ("warmup_updates", "decay_share"),
}


def with_begun_recipe(run: RunConfig, stored: Config | None) -> tuple[RunConfig, list[str]]:
    """Return `run` with the recipe of `stored`, the config of the checkpoint that it resumes, and notes on that."""
    if stored is None or (version := stored["task"].get("recipe_version", 1)) == run.task.recipe_version:
        return run, []
    begun: Config = {"task": {name: stored["task"].get(name, getattr(TaskOptions, name)) for name in _OF_THE_TASK}}
    for options in (ModelOptions, CriterionOptions):
        own = stored.get(options.SECTION) or {}
        begun[options.SECTION] = {each.name: own.get(each.name, each.default) for each in dataclasses.fields(options)}
    del begun["model"]["compile"], begun["model"]["checkpoint_activations"]  # they change only the speed
    for section, names in _OF_FAIRSEQ.items():
        own = stored.get(section) or {}
        begun[section] = {name: own[name] for name in names if name in own}
    config, heads = copy.deepcopy(run.config), begun["model"].pop("heads") or {}
    for section, values in begun.items():
        config[section] |= {name: value for name, value in values.items() if f"{section}.{name}" not in run.users_keys}
    for key in (key for key in run.overridden if key.startswith(HEADS_PREFIX)):
        head, _, name = key.removeprefix(HEADS_PREFIX).partition(".")
        given = config["model"]["heads"].get(head)
        heads = merged(heads, {head: {name: given[name]} if name and given else given})
    config["model"]["heads"] = heads
    for section in ("optimizer", "lr_scheduler"):  # their copies of these options were made when the config was read
        copies = {"lr": config["optimization"]["lr"], "total_num_update": config["optimization"]["max_update"]}
        follows = (name for name in copies if name in config[section] and f"{section}.{name}" not in run.users_keys)
        config[section] |= {name: copies[name] for name in follows}
    return run.with_config(config), [
        f"The run began with version {version} of its preset's recipe, and keeps the options with which it began. "
        "For today's recipe, start a run in another folder."
    ]

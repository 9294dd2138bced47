"""Keep the batch size of an update the same on any number of processes, and across restarts."""

import math
from contextlib import suppress
from typing import Any

from mert_plugin.config.options.sections import DatasetOptions, DistributedOptions, OptimizationOptions
from mert_plugin.config.options.task import TaskOptions
from mert_plugin.config.presets import Config, merged
from mert_plugin.config.run import RunConfig
from mert_plugin.errors import UserError

Changes = dict[str, dict[str, Any]]  # new values, by section and name

_HOURS, _UPDATE_FREQ, _MAX_TOKENS = "task.batch_hours", "optimization.update_freq", "dataset.max_tokens"
_CLOSE_ENOUGH = 0.05  # a preset keeps its micro-batch where whole ones come this close to its batch


def hours_per_update(config: Config) -> float | None:
    """The audio in one update of full-length crops. None if the config sets no crop length."""
    task, dataset = TaskOptions.of(config["task"]), DatasetOptions.of(config.get("dataset") or {})
    if not (crop := task.max_sample_size):
        return None
    micro_batches = OptimizationOptions.of(config.get("optimization") or {}).update_freq[-1]
    world_size = DistributedOptions.of(config.get("distributed_training") or {}).distributed_world_size
    return float(dataset.limits.clips(crop) * micro_batches * world_size * crop / task.sample_rate / 3600)


def with_batch_for(run: RunConfig, world_size: int, stored: Config | None = None) -> tuple[RunConfig, list[str]]:
    """Return `run` as `world_size` processes train it, and notes on its batch.

    `stored` is the config of the checkpoint that the run resumes, if there is one.
    """
    notes, hours = [], run.task.batch_hours
    if stored is not None and (kept := _begun_hours(run, stored)) and kept != hours:
        hours = kept
        notes.append(
            f"The run keeps the batch with which it began, {hours:.3g} hours an update. --batch-hours "
            "(task.batch_hours) changes it."
        )
    changes = _batch_of_hours(run, hours, world_size) if hours else _presets_batch(run, world_size)
    task = {"batch_hours": hours, "batch_world_size": world_size if run.task.batch_world_size else 0}
    recorded = {"task": task, "distributed_training": {"distributed_world_size": world_size}}
    fitted = run.with_config(merged(merged(run.config, changes), recorded))
    count, crop = fitted.optimization.update_freq[-1], run.task.max_sample_size
    if count != run.optimization.update_freq[-1] or "dataset" in changes:
        clips = f" and a micro-batch has {fitted.dataset.limits.clips(crop)} clips" if "dataset" in changes else ""
        goal = f"{hours:.3g} hours of audio per update" if hours else "the preset's batch"
        notes.append(
            f"The world size is {world_size}, so update_freq is {count}{clips}, the nearest to {goal}. For another "
            "batch, give --batch-hours (task.batch_hours) or 'optimization.update_freq=[N]'."
        )
    return fitted, notes


def _begun_hours(run: RunConfig, stored: Config) -> float | None:
    """The batch of the run so far, if it or the preset counts in hours, and the user gives no other."""
    if not run.users_keys & {_HOURS, _UPDATE_FREQ, "task.batch_world_size"} and run.task.max_sample_size:
        with suppress(UserError):  # the restore reports a config that does not fit
            return stored["task"].get("batch_hours") or (hours_per_update(stored) if run.task.batch_hours else None)
    return None


def _batch_of_hours(run: RunConfig, hours: float, world_size: int) -> Changes:
    if not (crop := run.task.max_sample_size) and _HOURS not in run.users_keys:
        return {}
    if not crop or _UPDATE_FREQ in run.overridden:
        raise UserError(
            "--batch-hours (task.batch_hours) computes optimization.update_freq from task.max_sample_size. Set "
            "task.max_sample_size, and do not set optimization.update_freq."
        )
    clips = hours * 3600 * run.task.sample_rate / crop / world_size
    if _HOURS not in run.users_keys:
        exact = clips / run.dataset.limits.clips(crop)
        whole = max(1, int(exact + 0.5))
        if abs(whole / exact - 1) <= _CLOSE_ENOUGH or _MAX_TOKENS in run.overridden or run.dataset.batch_size:
            return {"optimization": {"update_freq": [whole]}}
    elif clips < 0.5:
        raise UserError(f"--batch-hours {hours:g} is less than one crop for each process, {hours / clips:.2g} hours.")
    return _micro_batches_for(run, crop, clips)


def _presets_batch(run: RunConfig, world_size: int) -> Changes:
    """Without `task.batch_world_size` only `update_freq` changes, so on very many processes the batch grows."""
    given, crop = run.optimization.update_freq, run.task.max_sample_size
    preset_size = run.task.batch_world_size or run.distributed.distributed_world_size
    if _UPDATE_FREQ in run.overridden or world_size == preset_size:
        return {}
    is_users = _MAX_TOKENS in run.overridden or run.dataset.batch_size or len(given) > 1
    if run.task.batch_world_size and crop and not is_users:
        return _micro_batches_for(run, crop, run.dataset.limits.clips(crop) * given[0] * preset_size / world_size)
    return {"optimization": {"update_freq": [max(1, int(count * preset_size / world_size + 0.5)) for count in given]}}


def _micro_batches_for(run: RunConfig, crop: int, clips: float) -> Changes:
    """Return the options that fit `clips` clips per process into the fewest micro-batches that the config allows."""
    steps = math.ceil(max(1, round(clips)) / (most := run.dataset.limits.clips(crop)))
    changes: Changes = {"optimization": {"update_freq": [steps]}}
    if (each := max(1, round(clips / steps))) != most:
        changes["dataset"] = {"max_tokens": each * crop}
        if valid := run.dataset.valid_limits.max_tokens:  # or validation would draw other masks
            changes["dataset"]["max_tokens_valid"] = valid
    return changes

"""What a run will take: updates, repeats of its music, memory, time and disk. None stands for unknown."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mert_plugin.config.batch import hours_per_update
from mert_plugin.config.run import shard_names
from mert_plugin.data.corpus.manifest_text import manifest_start
from mert_plugin.data.packs.layout import AnyLayout, PackedLayout
from mert_plugin.errors import UserError
from mert_plugin.launch.planning import sizes, timings
from mert_plugin.launch.planning.plan import Plan


@dataclass(frozen=True)
class Costs:
    updates: int | None
    parameters: int | None
    clips_per_epoch: int | None
    corpus_hours: list[float] | None
    passes_over_corpus: list[float] | None  # the repeats: the hours of audio trained on, divided by each corpus's
    peak_memory_bytes: int | None  # of each process
    training_hours: float | None
    gpu_hours: float | None
    timed_on: str | None  # None if the time is an estimate
    checkpoint_bytes: int | None
    disk_bytes: int | None


def _size(layout: AnyLayout | None, splits: list[str], rate_hz: int) -> tuple[float, float]:
    """The clips and the hours of these training splits together."""
    if layout is None:
        raise UserError("The corpus was not read.")
    if isinstance(layout, PackedLayout):
        layout.require(splits[0], -1, [], [])
        packed = layout.generation.splits.get(splits[0]) or layout.generation.splits["train"]
        return packed.clips, packed.samples / rate_hz / 3600
    starts = [manifest_start(layout.manifest(split)) for split in splits]
    samples = sum(sum(length for _, length in start.rows) / start.share for start in starts)
    return sum(len(start.rows) / start.share for start in starts), samples / rate_hz / 3600


class _Music(NamedTuple):
    """What a run trains on. The lists have one entry for each corpus."""

    clips_per_epoch: int
    hours: list[float]
    shares: list[float]  # of the crops
    crop_hours: list[float]  # a crop is no longer than the average clip


def _music(plan: Plan) -> _Music | None:
    run, task, (first, *others) = plan.run, plan.run.task, plan.corpora.layouts
    shards = shard_names(run.dataset.train_subset, task.sharding_data)
    crop_hours = (task.max_sample_size or math.inf) / task.sample_rate / 3600
    try:
        each = [
            _size(first, shards, task.sample_rate),
            *(_size(other, ["train"], task.sample_rate) for other in others),
        ]
        at_once = [each[0][0] / len(shards), *(clips for clips, _ in each[1:])]
        shares = task.corpus_weights or [clips / sum(at_once) for clips in at_once]
        crops = [min(crop_hours, hours / clips) for clips, hours in each]
    except (UserError, ZeroDivisionError):  # a dry run needs no corpus
        return None
    return _Music(max(1, round(sum(at_once))), [hours for _, hours in each], shares, crops) if all(crops) else None


def _hours_per_update(plan: Plan, music: _Music | None) -> list[float]:
    """The audio that an average update takes from each corpus. An update ends with its epoch at the latest."""
    if not (planned := hours_per_update(plan.run.config)) or music is None:
        return [planned] if planned else []
    clips = round(planned * 3600 * plan.run.task.sample_rate / plan.run.task.max_sample_size)
    average = music.clips_per_epoch / math.ceil(music.clips_per_epoch / clips)
    return [average * share * crop for share, crop in zip(music.shares, music.crop_hours)]


def _checkpoint_files(plan: Plan, updates: int | None) -> int | None:
    """The most checkpoints that exist at one time. None if milestones come by an unknown number of updates."""
    run, options = plan.run, plan.run.checkpoint
    if options.no_save:
        return 0
    if run.task.stretch_milestones:
        updates = run.optimization.max_update or None
    milestones: float = run.config["lr_scheduler"]["_name"] == "hold_decay"
    if options.save_interval_updates > 0:
        milestones += math.inf if updates is None else updates // options.save_interval_updates
    if options.keep_interval_updates > 0:
        milestones = min(milestones, options.keep_interval_updates)
    best = (1 + max(0, options.keep_best_checkpoints)) * bool(run.valid_splits or run.suite)
    others = 2 + run.task.keep_recent_checkpoints + best  # a new one is written before the old one goes
    return None if milestones == math.inf else others + int(milestones)


def costs(plan: Plan, gpu: str | None) -> Costs:
    """`gpu` is as for `timings.speed`."""
    run, crop, world_size = plan.run, plan.run.task.max_sample_size, plan.topology.world_size
    speed, music = timings.speed(plan, gpu), _music(plan)
    timing, audio_hours = speed.timing if speed else None, _hours_per_update(plan, music)
    update_hours = sum(audio_hours) / speed.audio_seconds_per_second / world_size if speed else None
    updates, hours = run.optimization.max_update or None, run.task.train_hours or None
    if hours:
        updates = max(1, round(hours / update_hours)) if update_hours else None
    elif updates and update_hours:
        hours = updates * update_hours
    repeats = [updates * each / size for each, size in zip(audio_hours, music.hours)] if music and updates else None
    size = sizes.model_size(run, plan.corpora.layouts[0])
    parameters = size.parameters if size else None
    memory = timing["peak_memory_bytes"] if timing else None
    if memory is None and size and crop:
        precision = run.precision_on(None if gpu is None else 8)
        memory = round(size.memory_bytes(run, run.dataset.limits.clips(crop), precision, world_size))
    moments = size.parameters - size.frozen_parameters if size and not run.checkpoint.no_save_optimizer_state else 0
    each = parameters and parameters * (4 + 4 * run.ema.store_ema) + 8 * moments
    files = _checkpoint_files(plan, None if run.task.train_hours and not timing else updates)  # an estimate is no bound
    return Costs(
        updates=updates,
        parameters=parameters,
        clips_per_epoch=music.clips_per_epoch if music else None,
        corpus_hours=music.hours if music else None,
        passes_over_corpus=repeats or None,
        peak_memory_bytes=memory,
        training_hours=hours,
        gpu_hours=hours * world_size if hours and gpu is not None else None,
        timed_on=f"{timing['processes']} × {timing['device']}" if timing else None,
        checkpoint_bytes=each,
        disk_bytes=each * files if each and files is not None else None,
    )

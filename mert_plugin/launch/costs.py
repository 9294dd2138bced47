"""What a run will take: updates, repeats of its music, memory, time, disk, and cores for its loader.

The speed is the one that `mert bench` has measured on this account, or else an estimate. None stands for unknown.
"""

import hashlib
import math
import os
import random
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mert_plugin.config.run import hours_per_update
from mert_plugin.config.task import teacher_name
from mert_plugin.core.errors import UserError
from mert_plugin.core.files import cache_folder, read_json, write_json
from mert_plugin.core.processes import usable_cores
from mert_plugin.data.catalog_header import BYTES_PER_SAMPLE, Cutting
from mert_plugin.launch.plan import Plan

USUAL_GPU, USUAL_SHARE_OF_PEAK = "H100", 0.4
_MOST_UPDATES_A_SECOND = 50  # a small batch waits for kernel launches and for the exchange of gradients
# Dense half-precision TFLOP/s. A name counts before a shorter one that it contains.
_PEAK_TFLOPS = {
    **{"B200": 2250, "H200": 989, "H100": 989, "H800": 989, "A100": 312, "A800": 312, "L40S": 362, "L40": 181},
    **{"A6000": 155, "A40": 150, "A10": 125, "L4": 121, "V100": 125, "T4": 65, "4090": 165, "3090": 71},
}
# Seconds of audio that one core loads in a second: about 60% of what `benchmarks.worker` measures.
AUDIO_PER_CORE = {"flac": 1500, "pcm": 15000}
USUAL_CORES = 8  # that a node has for each GPU
_S3_REQUESTS_PER_SECOND = 5500
_PROBE_THREADS, _PROBE_SECONDS = 16, 0.25


@dataclass(frozen=True)
class _Speed:
    audio_seconds_per_second: float  # of one process
    basis: str  # the device, and how its speed is known
    timing: dict[str, Any] | None = None  # the figures of `mert bench`; None for an estimate


def _speed_of(plan: Plan, gpu: str | None) -> _Speed | None:
    """`gpu` is the name of the GPUs: empty if it is unknown, and None for a CPU, whose speed is never estimated."""
    run, timing = plan.run, _recall(plan)
    device = timing["device"].upper() if timing else ""
    if timing and (gpu is None) == device.startswith("CPU") and (gpu or "").upper() in device:
        each = timing["audio_seconds_per_second"] / timing["processes"]
        return _Speed(each, f"{timing['device']}, as measured", timing)
    if gpu is None or (size := plan.model_size) is None:
        return None
    name = next((name for name in _PEAK_TFLOPS if name in gpu.upper()), USUAL_GPU)
    each = USUAL_SHARE_OF_PEAK * _PEAK_TFLOPS[name] * 1e12 / size.flops_per_audio_second
    if crop := run.task.max_sample_size:
        update_seconds = plan.update_freq * run.dataset.limits.clips(crop) * crop / run.task.sample_rate
        each = min(each, update_seconds * _MOST_UPDATES_A_SECOND)
    return _Speed(each, f"{name} at up to {USUAL_SHARE_OF_PEAK:.0%} of its peak")


def _folder(plan: Plan) -> Path:
    """The folder of timings that all runs share whose micro-batches cost the same."""
    run, task = plan.run, plan.run.task
    model = {name: value for name, value in vars(run.model).items() if not name.startswith(("valid_", "tokenizer_"))}
    batch = task.max_sample_size, run.dataset.limits.clips(task.max_sample_size or 1), task.label_names
    how = task.precision, task.capture, task.strategy, run.common.cpu, run.config["optimizer"]["_name"]
    return cache_folder() / "timings" / hashlib.sha256(repr((model, batch, how)).encode()).hexdigest()[:16]


def remember(plan: Plan, figures: dict[str, Any]) -> None:
    with suppress(OSError):  # a home that is read-only
        _folder(plan).mkdir(parents=True, exist_ok=True)
        write_json(_folder(plan) / f"{plan.update_freq}.json", {**figures, "update_freq": plan.update_freq})


def _recall(plan: Plan) -> dict[str, Any] | None:
    """The stored figures with the nearest `update_freq`."""
    with suppress(OSError, UserError, ValueError):
        return dict(
            read_json(min(_folder(plan).glob("[0-9]*.json"), key=lambda f: abs(int(f.stem) - plan.update_freq)))
        )
    return None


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


class _Music(NamedTuple):
    """What a run trains on. The lists have one entry for each corpus."""

    clips_per_epoch: int
    hours: list[float]
    shares: list[float]  # of the crops
    crop_hours: list[float]  # a crop is no longer than the average clip


def _music(plan: Plan) -> _Music | None:
    task, sizes = plan.run.task, [size for size in plan.training_sizes if size and size.samples]
    if len(sizes) < len(plan.training_sizes):
        return None
    at_once = [sizes[0].clips / max(1, task.sharding_data), *(size.clips for size in sizes[1:])]
    shares = task.corpus_weights or [clips / sum(at_once) for clips in at_once]
    hours = [size.samples / task.sample_rate / 3600 for size in sizes]
    crop_hours = (task.max_sample_size or math.inf) / task.sample_rate / 3600
    crops = [min(crop_hours, each / size.clips) for each, size in zip(hours, sizes)]
    return _Music(max(1, round(sum(at_once))), hours, shares, crops)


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
    """`gpu` is as for `_speed_of`."""
    run, crop, world_size = plan.run, plan.run.task.max_sample_size, plan.topology.world_size
    speed, music = _speed_of(plan, gpu), _music(plan)
    timing, audio_hours = speed.timing if speed else None, _hours_per_update(plan, music)
    update_hours = sum(audio_hours) / speed.audio_seconds_per_second / world_size if speed else None
    updates, hours = run.optimization.max_update or None, run.task.train_hours or None
    if hours:
        updates = max(1, round(hours / update_hours)) if update_hours else None
    elif updates and update_hours:
        hours = updates * update_hours
    repeats = [updates * each / size for each, size in zip(audio_hours, music.hours)] if music and updates else None
    size = plan.model_size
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


@dataclass(frozen=True)
class Loading:
    """What the loader needs on one node, beside what this machine has."""

    loader_workers: int  # for each process
    codec: str
    speed_of: str | None  # the device whose speed the needs follow from
    cores_needed: int | None
    cores_needed_for_pcm: int | None
    cores_available: int
    read_mb_per_second_needed: float | None
    read_mb_per_second_available: float | None
    requests_per_second_needed: float | None = None  # of all nodes, to a corpus at a URL


def _probe(clips: Sequence[tuple[Path, int]], crop_samples: int) -> tuple[float, float] | None:
    """The bytes of a sample, and the bytes a second at which crops are read, several at a time as by the loader."""
    done: list[tuple[int, float]] = []  # the bytes and the samples of each crop

    def read(share: Sequence[tuple[Path, int]]) -> None:
        for path, samples in share:
            with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
                size, part = os.fstat(file.fileno()).st_size, min(1, crop_samples / samples)
                file.seek(int(random.random() * (1 - part) * size))
                done.append((len(file.read(int(part * size))), part * samples))

    shares = (clips[first::_PROBE_THREADS] for first in range(min(len(clips), _PROBE_THREADS)))
    threads = [threading.Thread(target=read, args=(share,), daemon=True) for share in shares]
    start = time.perf_counter()
    for thread in threads:
        thread.start()
    for thread in threads:  # a slow mount must not hold up the plan
        thread.join(max(0, start + _PROBE_SECONDS - time.perf_counter()))
    if not (crops := done[:]):
        return None
    total = sum(size for size, _ in crops)
    return total / sum(samples for _, samples in crops), total / (time.perf_counter() - start)


def loading(plan: Plan, gpu: str | None, processes: int) -> Loading:
    """Estimate the loader's needs. `gpu` is the name of the GPUs: empty if it is unknown, and None for a CPU."""
    run, size, cores = plan.run, plan.training_sizes[0], usable_cores()
    clips, stated = (size.files, size.bytes_per_sample) if size else ((), None)
    are_wav = 2 * sum(path.suffix.lower() == ".wav" for path, _ in clips) > len(clips)
    codec = "pcm" if are_wav or (stated or 0) >= BYTES_PER_SAMPLE["pcm"] else "flac"
    workers = run.dataset.workers(cores // processes, on_gpu=gpu is not None)
    if (speed := _speed_of(plan, gpu)) is None:
        return Loading(workers, codec, None, None, None, cores, None, None)
    busy = max(0.05, 1 - speed.timing["data_wait_share"]) if speed.timing else 1
    loaded = speed.audio_seconds_per_second / busy / run.task.reuse_crops  # if it never waited
    needed = {name: processes * (1 + math.ceil(loaded / each)) for name, each in AUDIO_PER_CORE.items()}
    probed = _probe(clips, run.task.max_sample_size or 2**40)
    bytes_per_sample = probed[0] if probed else stated or BYTES_PER_SAMPLE[codec]
    return Loading(
        workers,
        codec,
        speed_of=speed.basis,
        cores_needed=needed[codec],
        cores_needed_for_pcm=needed["pcm"],
        cores_available=cores,
        read_mb_per_second_needed=processes * loaded * run.task.sample_rate * bytes_per_sample / 1e6,
        read_mb_per_second_available=probed[1] / 1e6 if probed else None,
        requests_per_second_needed=_requests_per_second(plan, loaded) if plan.has_remote_corpus else None,
    )


def _requests_per_second(plan: Plan, audio_seconds_per_process: float) -> float:
    """One for each crop, and one for each teacher whose labels lie in the packs. A cache lowers the number."""
    task = plan.run.task
    teachers = set() if task.label_dir else set(map(teacher_name, task.file_labels))
    crop_seconds = task.max_sample_size / task.sample_rate if task.max_sample_size else Cutting.segment_seconds
    return plan.topology.world_size * audio_seconds_per_process / crop_seconds * (1 + len(teachers))


def shortages(needs: Loading, processes: int, is_this_machine: bool) -> list[str]:
    """Notes on what this machine, or else a usual node, lacks to keep its GPUs busy."""
    fixes, cores = {}, needs.cores_needed or 0
    if cores > max(needs.cores_available, 0 if is_this_machine else USUAL_CORES * processes):
        fixes["loader"] = f"give the run {cores} cores on each node"
    elif is_this_machine and cores > processes * (1 + needs.loader_workers):
        fixes["loader"] = "raise dataset.num_workers"
    if fixes and needs.codec == "flac":
        fixes["loader"] += f", prepare the corpus with --codec pcm (which needs {needs.cores_needed_for_pcm} cores)"
    if is_this_machine and (needs.read_mb_per_second_available or math.inf) < (needs.read_mb_per_second_needed or 0):
        fixes["disk"] = "copy the corpus to a faster one"
    if (needs.requests_per_second_needed or 0) > _S3_REQUESTS_PER_SECOND:
        fixes[f"bucket, since one prefix of S3 starts at {_S3_REQUESTS_PER_SECOND:,} requests a second,"] = (
            "give --cache"
        )
    return [
        f"The {part} may be too slow for the GPUs. If the log shows a data wait, {fix}, or raise task.reuse_crops."
        for part, fix in fixes.items()
    ]

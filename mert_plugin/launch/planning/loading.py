"""The cores and the disk speed that a run's loader needs on each node, beside those that this machine has."""

import math
import os
import random
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mert_plugin.config.label_sets import teacher_name
from mert_plugin.config.run import shard_names
from mert_plugin.data.corpus.layout import Layout
from mert_plugin.data.corpus.manifest_text import manifest_start
from mert_plugin.data.packs.layout import PackedLayout
from mert_plugin.data.record.header import Cutting
from mert_plugin.errors import UserError
from mert_plugin.launch.planning import timings
from mert_plugin.launch.planning.plan import Plan
from mert_plugin.runtime.processes import usable_cores

# Seconds of audio that one core loads in a second: about 60% of what `benchmarks.worker` measures.
AUDIO_PER_CORE = {"flac": 1500, "pcm": 15000}
_BYTES_PER_SAMPLE = {"flac": 1.2, "pcm": 2.0}  # of a corpus that is not here
USUAL_CORES = 8  # that a node has for each GPU
_S3_REQUESTS_PER_SECOND = 5500
_PROBED_CLIPS, _PROBE_THREADS, _PROBE_SECONDS = 64, 16, 0.25


@dataclass(frozen=True)
class Loading:
    """What the loader needs on one node. None stands for unknown."""

    loader_workers: int  # for each process
    codec: str
    speed_of: str | None  # the device whose speed the needs follow from
    cores_needed: int | None
    cores_needed_for_pcm: int | None
    cores_available: int
    read_mb_per_second_needed: float | None
    read_mb_per_second_available: float | None
    requests_per_second_needed: float | None = None  # of all nodes, to a corpus at a URL


def _some_clips(plan: Plan) -> list[tuple[Path, int]]:
    """Some clips of an unpacked corpus: others each time, so that one probe does not warm the cache for the next."""
    layout, shards = plan.corpora.layouts[0], shard_names(plan.run.dataset.train_subset, plan.run.task.sharding_data)
    if not isinstance(layout, Layout):
        return []
    with suppress(UserError):
        start = manifest_start(layout.manifest(shards[0]))
        chosen = random.sample(start.rows, min(len(start.rows), _PROBED_CLIPS))
        return [(start.root / name, samples) for name, samples in chosen if samples]
    return []


def _packed_bytes_per_sample(plan: Plan) -> float | None:
    if not isinstance(layout := plan.corpora.layouts[0], PackedLayout):
        return None
    packs, splits = layout.generation.packs, layout.generation.splits.values()
    stored, clips = sum(pack.segments for pack in packs), sum(split.clips for split in splits)
    samples = sum(split.samples for split in splits)
    return sum(pack.size for pack in packs) / stored * clips / samples if samples else None


def _probe(clips: list[tuple[Path, int]], crop_samples: int) -> tuple[float, float] | None:
    """The bytes of a sample, and the bytes a second at which crops are read, several at a time as by the loader."""
    done: list[tuple[int, float]] = []  # the bytes and the samples of each crop

    def read(share: list[tuple[Path, int]]) -> None:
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
    run, clips, cores = plan.run, _some_clips(plan), usable_cores()
    codec = "pcm" if 2 * sum(path.suffix.lower() == ".wav" for path, _ in clips) > len(clips) else "flac"
    packed = _packed_bytes_per_sample(plan)
    if packed and packed >= _BYTES_PER_SAMPLE["pcm"]:
        codec = "pcm"
    workers = run.dataset.workers(cores // processes, on_gpu=gpu is not None)
    if (speed := timings.speed(plan, gpu)) is None:
        return Loading(workers, codec, None, None, None, cores, None, None)
    busy = max(0.05, 1 - speed.timing["data_wait_share"]) if speed.timing else 1
    loaded = speed.audio_seconds_per_second / busy / run.task.reuse_crops  # if it never waited
    needed = {name: processes * (1 + math.ceil(loaded / each)) for name, each in AUDIO_PER_CORE.items()}
    probed = _probe(clips, run.task.max_sample_size or 2**40)
    bytes_per_sample = probed[0] if probed else packed or _BYTES_PER_SAMPLE[codec]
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

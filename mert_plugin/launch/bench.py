"""Time a real training run through the launcher, by default on synthetic music with random labels."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from mert_plugin.config.presets import override_key
from mert_plugin.config.task import SAMPLE_RATE_HZ
from mert_plugin.core.errors import UserError
from mert_plugin.core.urls import Location
from mert_plugin.data.catalog_header import Cutting
from mert_plugin.data.layout import write_dictionary
from mert_plugin.data.unpacked import write_manifest
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.launch.plan import Placement, Plan, Request, make_plan

FILES, SHORT_FILES, CODES = 8, 128, 1024
_TRACK_SECONDS, _TRACK_SPREAD = 210, 0.5  # the median length of a track, and the deviation of its logarithm
_LEAST_GPU_RATE = 2e12  # in FLOP/s; below this, larger matrices would take minutes and gain nothing
WARM_UP_LINES, LEAST_LINES = 2, 3  # of the log
_AUDIO_SECONDS_A_LINE = 2400  # audio per log line on a GPU, where each line synchronises with the device
# Enough clips that batches of new shapes keep coming while a GPU is timed. Label files take time to index.
_ROWS, _LABELLED_ROWS, _CPU_ROWS = 65_536, 16_384, 1024
_QUIET = (
    *("common.log_format=json", "common.tensorboard_logdir=null", "common.wandb_project=null"),
    *("dataset.disable_validation=true", "checkpoint.no_save=true", "optimization.max_update=100000000"),
    "model.tokenizer_updates=10",  # an update takes as long with a rough teacher
)


def _segment_seconds(rng: np.random.Generator, rows: int) -> np.ndarray:
    """The lengths of so many segments, as `mert prepare` cuts them from usual tracks."""
    whole, rest = np.divmod(rng.lognormal(np.log(_TRACK_SECONDS), _TRACK_SPREAD, rows), Cutting.segment_seconds)
    seconds = np.full(rows, Cutting.segment_seconds)
    lasts = np.cumsum(whole.astype(int) + 1) - 1
    is_kept = (lasts < rows) & (rest >= Cutting.min_seconds)
    seconds[lasts[is_kept]] = rest[is_kept]
    return seconds


def write_corpus(
    folder: Path,
    rows: int,
    seconds: int,
    labels: Sequence[str],
    label_rate_hz: float = 75,
    sample_rate_hz: int = SAMPLE_RATE_HZ,
    has_track_ends: bool = False,
) -> None:
    """Write a corpus of `rows` clips that all link to a few FLAC files, so that they stay in the page cache.

    With `has_track_ends`, as many clips are shorter than `seconds` as in real music, so batches come in many shapes.
    """
    rng, samples = np.random.default_rng(0), seconds * sample_rate_hz
    music = [np.resize(synthesise(rng, seconds), samples) for _ in range(FILES)]
    files, lengths = np.arange(rows) % FILES, [samples] * FILES
    if has_track_ends:
        real = _segment_seconds(rng, rows)
        short = np.flatnonzero(real < min(seconds, Cutting.segment_seconds))
        files[short] = FILES + np.arange(len(short)) % SHORT_FILES
        lengths += [int(each * sample_rate_hz) for each in real[short[:SHORT_FILES]]]
    for number, length in enumerate(lengths):
        soundfile.write(folder / f"{number}.flac", music[number % FILES][:length], sample_rate_hz)
    for number in range(1000):
        os.symlink(".", folder / f"album_{number:04d}")
    names = (f"album_{row % 1000:04d}/album_{row // 1000 % 1000:04d}/{file}.flac" for row, file in enumerate(files))
    write_manifest(folder / "train.tsv", str(folder), zip(names, (lengths[file] for file in files)))
    for label in labels:
        counts = (int(label_rate_hz * length / sample_rate_hz) for length in lengths)
        lines = [" ".join(map(str, rng.integers(CODES, size=count))) + "\n" for count in counts]
        write_dictionary(folder / f"dict.{label}.txt", [1] * CODES)
        with open(folder / f"train.{label}", "w") as file:
            file.writelines(lines[number] for number in files)


@dataclass(frozen=True)
class Timing:
    plan: Plan
    lines: list[dict[str, float]]  # the log lines after the warm-up

    @property
    def _seconds(self) -> list[float]:
        return [line["speed/seconds_per_update"] for line in self.lines]

    def mean(self, name: str) -> float:
        """The average of a rate over the whole time, so that a stall counts in full."""
        return float(np.average([line[f"speed/{name}"] for line in self.lines], weights=self._seconds))

    @property
    def seconds_per_update(self) -> float:
        return statistics.fmean(self._seconds)

    @property
    def slowest_update(self) -> float:
        """As a multiple of the median. Where a line has several updates, all of its delay is put down to one."""
        return 1 + self.plan.run.common.log_interval * (max(self._seconds) / statistics.median(self._seconds) - 1)


def _plan(preset: str, overrides: Sequence[str], processes: int | None) -> Plan:
    request = Request(preset, Placement(1, processes, 0), overrides, {"run_dir": os.devnull})  # with no run to resume
    return make_plan(request, os.environ, for_this_machine=True)


def time_run(
    preset: str,
    overrides: Sequence[str],
    seconds: float,
    data: Location | None = None,
    processes: int | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Timing:
    """Time a preset on `data`, or on synthetic music. On a CPU, a GPU preset gets two clips per update."""
    plan, given = _plan(preset, overrides, processes), set(map(override_key, overrides))
    task, crop = plan.run.task, plan.run.task.max_sample_size or 5 * plan.run.task.sample_rate
    ours = list(_QUIET)
    if not plan.gpus and plan.requested.distributed.distributed_world_size > 1:
        ours += [f"dataset.max_tokens={2 * crop}", "optimization.update_freq=[1]"]
    overrides = [*(each for each in ours if override_key(each) not in given), *overrides]
    plan = _plan(preset, overrides, processes)
    clips = plan.run.dataset.limits.clips(crop) * plan.update_freq
    interval = math.ceil(_AUDIO_SECONDS_A_LINE * task.sample_rate / (clips * crop)) if plan.gpus else 1
    overrides += [] if "common.log_interval" in given else [f"common.log_interval={interval}"]
    plan, clips = _plan(preset, overrides, processes), clips * plan.topology.world_size
    with tempfile.TemporaryDirectory(prefix="mert-bench-") as name:
        if data is None and "task.data" not in given:
            data = folder = Path(name)
            length = 1 + math.ceil(crop / task.sample_rate)
            least = (_LABELLED_ROWS if task.file_labels else _ROWS) if plan.gpus else _CPU_ROWS
            rows = clips * math.ceil(least / clips)  # so that an epoch ends with a full update
            write_corpus(folder, rows, length, task.file_labels, task.label_rate, task.sample_rate, has_track_ends=True)
            overrides += ["task.sharding_data=-1", "task.label_dir=null", "task.numpy_memmap_label=false"]
        command = [sys.executable, "-m", "mert_plugin.launch", preset, "0", "--nnodes=1"]
        command += [f"--nproc-per-node={plan.topology.nproc_per_node}", f"--run-dir={name}/run"]
        command += [f"--data={data}"] * (data is not None) + overrides
        return Timing(plan, _lines(command, seconds, environ))


def _lines(command: list[str], seconds: float, environ: Mapping[str, str]) -> list[dict[str, float]]:
    """Run `command`, and stop it once its log has enough measurements."""
    lines, output, measured = [], [], 0.0
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            for text in run.stdout or ():
                if '{"split"' not in text:
                    output.append(text)
                    if "Each pass merges" in text or "captured" in text or "Out of memory" in text:
                        print(text.partition("| ")[2], end="", file=sys.stderr)
                    continue
                lines.append(line := json.loads(text[text.index("{") :]))
                if len(lines) > WARM_UP_LINES:
                    measured += (line["num_updates"] - lines[-2]["num_updates"]) * line["speed/seconds_per_update"]
                if measured >= seconds and len(lines) >= WARM_UP_LINES + LEAST_LINES:
                    return lines[WARM_UP_LINES:]
        finally:
            run.kill()  # its workers die with it
            run.communicate()  # until they have, they hold the pipe and write to the run folder
    raise UserError("The run ended before it could be timed:\n" + "".join(output[-15:]).rstrip())


def figures(timing: Timing) -> dict[str, object]:
    """What `mert bench` reports."""
    import torch  # only now, so that it takes no memory while the run is timed

    plan = timing.plan
    precision = plan.run.precision_on(plan.gpus[0].capability if plan.gpus else None)
    torch.set_num_threads(int({**plan.environ, **plan.env_defaults}["OMP_NUM_THREADS"]))
    rate = _matmul_rate("cuda" if plan.gpus else "cpu", precision)
    return {
        "preset": plan.preset.name,
        "device": plan.gpus[0].name if plan.gpus else f"CPU, {torch.get_num_threads()} threads",
        "processes": plan.topology.world_size,
        "precision": precision,
        "clips_per_update": round(statistics.median(line["bsz"] for line in timing.lines)),
        "seconds_per_update": timing.seconds_per_update,
        "slowest_update": timing.slowest_update,
        "audio_seconds_per_second": timing.mean("audio_seconds_per_second"),
        "matmul_flops_per_second": rate,
        "share_of_matmul_rate": 1e12 * timing.mean("tflops") / rate,
        "peak_memory_bytes": round(1e9 * timing.lines[-1]["speed/peak_memory_gb"]),
        "data_wait_share": timing.mean("data_wait_share"),
    }


def _matmul_rate(device: str, precision: str, seconds: float = 3.0) -> float:
    """The FLOP/s that the device sustains over `seconds` of matrix products."""
    rate = _rate(device, precision, 2048, 0.1 if device == "cuda" else seconds)
    return rate if device != "cuda" or rate < _LEAST_GPU_RATE else _rate(device, precision, 8192, seconds)


def _rate(device: str, precision: str, size: int, seconds: float) -> float:
    import torch

    from mert_plugin.training.trainer import DTYPES

    burst = 20 if device == "cuda" else 1
    matrix = torch.randn(size, size, device=device).to(DTYPES[precision])
    product, count = matrix @ matrix, 0
    float(product[0, 0])  # waits for the device
    start = time.perf_counter()
    while (taken := time.perf_counter() - start) < seconds:
        for _ in range(burst):
            torch.mm(matrix, matrix, out=product)
        float(product[0, 0])
        count += burst
    return 2 * size**3 * count / taken

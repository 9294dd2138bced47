"""What a run has done so far: its position in the data, its pending updates and its throughput."""

import logging
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mert_plugin.config.run import RunConfig
from mert_plugin.data.schedule import Position
from mert_plugin.training.distributed import World

logger = logging.getLogger(__name__)


# A run's progress through its data and its training time.


@dataclass
class Progress:
    updates: int
    position: Position
    epoch: int = 0  # the epoch of the last update in this process; 0 before the first

    def state_dict(self) -> dict[str, Any]:
        return self.position.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        limits, _ = self.position.taken[-1]
        self.position = Position.of(state).under(limits)

    def is_finished(self, run: RunConfig, seconds: float) -> bool:
        limits, hours = run.optimization, run.task.train_hours
        return (
            (3600 * hours <= seconds if hours else 0 < limits.max_update <= self.updates)
            or 0 < limits.max_epoch < self.position.epoch
            or 0 < 3600 * limits.stop_time_hours <= seconds
        )


class Clock:
    """The total training time, summed over all restarts."""

    def __init__(self) -> None:
        self._earlier_seconds = 0.0
        self._started: float | None = None

    def start(self) -> None:
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + (0 if self._started is None else time.monotonic() - self._started)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier_seconds = state["seconds"]


# Updates whose results are still on the device. The CPU reads several at once, to avoid synchronising.


class PassLog(NamedTuple):
    keys: tuple[str, ...]  # of the logging output
    loss_and_size: Tensor
    values: Tensor  # one for each key
    clips: tuple[str, ...]


@dataclass
class PendingUpdate:
    update: int
    epoch: int
    after: Position
    counts: dict[str, float]  # statistics that the CPU knows without waiting for the device
    passes: list[PassLog] = field(default_factory=list)
    norms: Tensor = field(default_factory=lambda: torch.zeros(0))  # of the whole gradient, then perhaps of each layer
    # Needed to undo the update:
    learning_rate: Any = None
    step_counts: list[int] = field(default_factory=list)

    def tensors(self) -> list[Tensor]:
        """Return the gradient norms, followed by each pass's loss and logged values."""
        return [self.norms, *(tensor for log in self.passes for tensor in (log.loss_and_size[0], log.values))]


class UpdateResult(NamedTuple):
    """One update's statistics, summed over all ranks."""

    entry: PendingUpdate
    loss: float
    norm: float
    layer_norms: list[float]
    log: dict[str, float]
    counts: dict[str, float]
    suspects: list[str]  # the clips of the passes whose loss is not finite


def read_updates(entries: list[PendingUpdate], world: World) -> list[UpdateResult]:
    """Read the updates' results with a single device synchronisation. All ranks must call this together."""
    tensors = [tensor for entry in entries for tensor in entry.tensors()]
    flat = torch.cat([tensor.double().reshape(-1) for tensor in tensors])
    numbers, norms, mine = np.array(flat.tolist()), [], []
    for entry in entries:
        norms.append(numbers[: len(entry.norms)].tolist())
        numbers, passes = numbers[len(entry.norms) :], []
        for log in entry.passes:
            (loss,), values, numbers = np.split(numbers, [1, 1 + len(log.keys)])
            passes.append((log.keys, loss, values, () if np.isfinite(loss) else log.clips))
        mine.append((entry.counts, passes))
    return [_summed(entry, own, ranks) for entry, own, *ranks in zip(entries, norms, *world.gather(mine))]


def _summed(entry: PendingUpdate, norms: list[float], ranks: list[Any]) -> UpdateResult:
    counts: dict[str, float] = defaultdict(float)
    by_keys: dict[tuple[str, ...], Any] = defaultdict(float)
    suspects: list[str] = []
    total = 0.0
    for their_counts, passes in ranks:
        for key, count in their_counts.items():
            counts[key] += count
        for keys, loss, values, clips in passes:
            total += loss
            by_keys[keys] = by_keys[keys] + values
            suspects += clips
    log: dict[str, float] = defaultdict(float)
    for keys, values in by_keys.items():
        for key, value in zip(keys, values.tolist()):
            log[key] += value
    return UpdateResult(entry, float(total), norms[0], norms[1:], dict(log), counts, suspects)


# Measure a run's throughput in wall-clock time.

METERS = "train_inner"  # fairseq's name for the means since the last line of the log
MOST_WAIT_SHARE, LONGEST_WAIT_SECONDS = 0.2, 120


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Throughput:
    def __init__(self, world: World, rate_hz: int) -> None:
        self._world, self._rate_hz = world, rate_hz
        self._totals: dict[str, float] = defaultdict(float)
        self.restart()

    def restart(self) -> None:
        self._totals.clear()
        self._start = time.perf_counter()

    def add(self, sums: Mapping[str, float]) -> None:
        for key in ("samples", "flops", "waited_seconds"):
            self._totals[key] += sums[key]
        self._totals["updates"] += 1

    def take(self, updates_left: int | None) -> dict[str, float]:
        """Return the speed since the last call, including validation and saving. TFLOP/s is per device."""
        totals, seconds, ranks = self._totals, time.perf_counter() - self._start, self._world.size
        figures = {
            "speed/seconds_per_update": seconds / totals["updates"],
            "speed/audio_seconds_per_second": totals["samples"] / self._rate_hz / seconds,
            "speed/tflops": totals["flops"] / ranks / seconds / 1e12,
            "speed/data_wait_share": totals["waited_seconds"] / ranks / seconds,
            "speed/peak_memory_gb": peak_memory_bytes(self._world.device) / 1e9,
        }
        if updates_left is not None:
            figures["speed/hours_left"] = updates_left * figures["speed/seconds_per_update"] / 3600
        self.restart()
        return figures


class DataWait:
    """Warns, once, of a run that keeps waiting for its loader."""

    def __init__(self, run: RunConfig) -> None:
        self._run, self._seconds, self._has_warned = run, 0.0, False

    def see(self, figures: Mapping[str, float], updates: int) -> None:
        """Check the result of `Throughput.take`, which covers `updates` updates."""
        share, workers = figures["speed/data_wait_share"], self._run.dataset.num_workers
        self._seconds = self._seconds + updates * figures["speed/seconds_per_update"] if share > MOST_WAIT_SHARE else 0
        if self._seconds < LONGEST_WAIT_SECONDS or self._has_warned:
            return
        self._has_warned = True
        logger.warning(
            "The run spends %.0f%% of its time waiting for data, with %d loader workers for each process. If cores are "
            "idle, raise dataset.num_workers; if the disk is slow, copy the corpus to a local one. If all cores are "
            "busy, store the corpus with `mert prepare --codec pcm`. task.reuse_crops=%d halves the load on both.",
            *(100 * share, workers, 2 * self._run.task.reuse_crops),
        )

"""Updates whose results are still on the device. The host reads them late, many at once."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mert_plugin.data.schedule import Position
from mert_plugin.training.world import World


class PassLog(NamedTuple):
    keys: tuple[str, ...]  # of the logging output
    values: Tensor  # the loss, the sample size, and then one for each key
    clips: tuple[str, ...]


@dataclass
class Entry:
    update: int
    epoch: int
    after: Position
    counts: dict[str, float]  # what the host knows at once
    passes: list[PassLog] = field(default_factory=list)
    norm: Tensor | None = None
    # To take the update back:
    rates: Any = None
    step_counts: list[int] = field(default_factory=list)


class Result(NamedTuple):
    """Over all ranks."""

    entry: Entry
    loss: float
    norm: float
    log: dict[str, float]
    counts: dict[str, float]
    suspects: list[str]  # the clips of the passes whose loss is not finite


def read(entries: list[Entry], world: World) -> list[Result]:
    """Waits for the device, once. All ranks must ask together."""
    tensors = [tensor for entry in entries for tensor in (entry.norm, *(log.values for log in entry.passes))]
    flat = torch.cat([tensor.double().reshape(-1) for tensor in tensors if tensor is not None])
    numbers, norms, mine = np.array(flat.tolist()), [], []
    for entry in entries:
        norms.append(float(numbers[0]))
        numbers, passes = numbers[1:], []
        for keys, values, clips in entry.passes:
            passes.append((keys, numbers[: len(values)], () if np.isfinite(numbers[0]) else clips))
            numbers = numbers[len(values) :]
        mine.append((entry.counts, passes))
    return [_summed(entry, norm, ranks) for entry, norm, *ranks in zip(entries, norms, *world.gather(mine))]


def _summed(entry: Entry, norm: float, ranks: list[Any]) -> Result:
    counts: dict[str, float] = defaultdict(float)
    by_keys: dict[tuple[str, ...], Any] = defaultdict(float)
    suspects: list[str] = []
    for their_counts, passes in ranks:
        for key, count in their_counts.items():
            counts[key] += count
        for keys, values, clips in passes:
            by_keys[keys] = by_keys[keys] + values
            suspects += clips
    log: dict[str, float] = defaultdict(float)
    for keys, values in by_keys.items():
        for key, value in zip(keys, values[2:].tolist()):
            log[key] += value
    return Result(entry, float(sum(values[0] for values in by_keys.values())), norm, dict(log), counts, suspects)

"""Updates whose results are still on the device. The CPU reads several at once, to avoid synchronising."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mert_plugin.data.loading.schedule import Position
from mert_plugin.training.distributed.world import World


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


class Result(NamedTuple):
    """One update's statistics, summed over all ranks."""

    entry: PendingUpdate
    loss: float
    norm: float
    layer_norms: list[float]
    log: dict[str, float]
    counts: dict[str, float]
    suspects: list[str]  # the clips of the passes whose loss is not finite


def read(entries: list[PendingUpdate], world: World) -> list[Result]:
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


def _summed(entry: PendingUpdate, norms: list[float], ranks: list[Any]) -> Result:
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
    return Result(entry, float(total), norms[0], norms[1:], dict(log), counts, suspects)

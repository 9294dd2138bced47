"""How many micro-batches run in one pass."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch

from mert_plugin.config.run import RunConfig
from mert_plugin.training.health import is_out_of_memory
from mert_plugin.training.world import World

logger = logging.getLogger(__name__)

# A CPU gains only where Python's share of a pass is large, and loses once the pass outgrows its caches.
CPU_FLOPS, CPU_SAMPLES = 2e10, 4_000_000
GPU_MEMORY_SHARE = 0.85


def balanced(most: int, micro_batches: int) -> int:
    """The fewest in a pass that need no more passes than `most` do."""
    return -(-micro_batches // -(-micro_batches // max(1, most)))


def fitting(peak_bytes: Callable[[int], int], free_bytes: float, most: int) -> int:
    """How many fit, up to `most`. The peaks of passes of one and of two give a guess, which is then tried."""

    def peak(count: int) -> float:
        try:
            return peak_bytes(count)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        return math.inf

    if (one := peak(1)) > free_bytes or (two := peak(2)) > free_bytes:
        return 1
    count = balanced(min(most, 1 + int((free_bytes - one) // max(1, two - one))), most)
    while count > 2 and peak(count) > free_bytes:
        count = balanced(3 * count // 4, most)
    return count


class Merging:
    """A choice holds until the options behind it change, so that a resumed run takes the same passes."""

    def __init__(self, run: RunConfig, world: World, stored: dict[str, Any] | None) -> None:
        self._world, self._most = world, max(run.optimization.update_freq)
        asked = run.optimization.merge_batches
        self._basis = [asked, self._most, *run.dataset.limits, run.task.max_sample_size, run.task.capture]
        self.count: int | None = 1 if self._most == 1 else None if asked == "auto" else min(asked, self._most)
        if stored and stored.get("basis", self._basis if asked == "auto" else None) == self._basis:
            self.count = stored["count"]

    def choose(self, flops: float, samples: int, rehearse: Callable[[int], None], reserved_bytes: int) -> None:
        """From the size of a micro-batch on a CPU. On a GPU by trying: `rehearse` runs a pass and discards it."""
        device = self._world.device

        def peak_bytes(count: int) -> int:
            torch.cuda.reset_peak_memory_stats(device)
            rehearse(count)
            return torch.cuda.max_memory_allocated(device)

        if device.type == "cuda":
            usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            most = fitting(peak_bytes, GPU_MEMORY_SHARE * usable - reserved_bytes, self._most)
        else:
            most = int(min(CPU_FLOPS / flops, CPU_SAMPLES / samples))
        self.count = balanced(min(self._most, *self._world.gather(most)), self._most)
        logger.info("Each pass merges %d of an update's %d micro-batches.", self.count, self._most)

    def lower(self) -> bool:
        """After a lack of memory. False if there is nothing left to lower."""
        if not self.count or self.count == 1:
            return False
        self.count = balanced(3 * self.count // 4, self._most)
        return True

    def state_dict(self) -> dict[str, Any] | None:
        """All ranks must ask together. They go on with the lowest count among them."""
        if self.count is None:
            return None
        self.count = min(self._world.gather(self.count))
        return {"basis": self._basis, "count": self.count}

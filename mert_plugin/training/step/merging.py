"""Choose how many micro-batches are merged into one forward and backward pass."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch

from mert_plugin.config.run import RunConfig
from mert_plugin.errors import UserError
from mert_plugin.training.distributed.world import World
from mert_plugin.training.health import is_out_of_memory

logger = logging.getLogger(__name__)

# On a CPU, merging helps only while Python overhead dominates, and hurts once a pass outgrows the caches.
CPU_FLOPS, CPU_SAMPLES = 2e10, 4_000_000
GPU_MEMORY_SHARE = 0.85


def balanced(most: int, micro_batches: int) -> int:
    """Return the fewest micro-batches per pass that need no more passes than `most` per pass would."""
    return -(-micro_batches // -(-micro_batches // max(1, most)))


def fitting(peak_bytes: Callable[[int], float], idle_bytes: float, free_bytes: float, most: int) -> int:
    """Return how many micro-batches fit in one pass, up to `most`.

    The peak memory of one and of two gives an estimate, which is then tried. No pass is tried unless it is expected to
    fit. `idle_bytes` is the memory in use between passes.
    """
    if 2 * (one := peak_bytes(1)) - idle_bytes > free_bytes or (two := peak_bytes(2)) > free_bytes:
        return 1
    count = balanced(min(most, 1 + int((free_bytes - one) // max(1, two - one))), most)
    while count > 2 and peak_bytes(count) > free_bytes:
        count = balanced(3 * count // 4, most)
    return count


class Merging:
    """The number of micro-batches per pass. It is kept until its options change, so that a resume is exact."""

    def __init__(self, run: RunConfig, world: World, compares_clips: bool = False) -> None:
        """If the model `compares_clips`, as batch norm and a contrastive loss do, a pass is always one micro-batch."""
        self._world, self._most = world, 1 if compares_clips else max(run.optimization.update_freq)
        asked = run.optimization.merge_batches
        self._basis = [asked, self._most, *run.dataset.limits, run.task.max_sample_size, run.task.capture]
        self.count: int | None = 1 if self._most == 1 else None if asked == "auto" else min(asked, self._most)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the stored count, if the options that it was chosen under are unchanged."""
        now = {"basis": self._basis, "asked": self._basis[0], "device": self._world.device.type}
        if all(now[key] == value for key, value in state.items() if key != "count"):
            self.count = state["count"]

    def choose(
        self, flops: float, samples: int, rehearse: Callable[[int], None], reserved_bytes: int, communicates: bool
    ) -> None:
        """Choose the count: from the micro-batch size on a CPU, and on a GPU by trial passes, run by `rehearse`.

        A pass that `communicates` needs all ranks, so each decision uses the figures of the worst rank.
        """
        world, device = self._world, self._world.device

        def peak_bytes(count: int) -> float:
            torch.cuda.reset_peak_memory_stats(device)
            try:
                rehearse(count)
                peak: float = torch.cuda.max_memory_allocated(device)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if communicates and world.size > 1:  # the others are waiting inside the pass
                    fix = f"Set optimization.merge_batches={count // 2}" if count > 1 else "Lower dataset.max_tokens"
                    raise UserError(f"Out of memory in a trial pass of {count} micro-batches. {fix}.") from None
                peak = math.inf
            return max(world.gather(peak))

        if device.type == "cuda":
            usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            free = min(world.gather(GPU_MEMORY_SHARE * usable - reserved_bytes))
            most = fitting(peak_bytes, max(world.gather(torch.cuda.memory_allocated(device))), free, self._most)
        else:
            most = min(world.gather(int(min(CPU_FLOPS / flops, CPU_SAMPLES / samples))))
        self.count = balanced(min(self._most, most), self._most)
        logger.info("Each pass merges %d of an update's %d micro-batches.", self.count, self._most)

    def lower(self) -> bool:
        """Lower the count after running out of memory. Return False if it is already 1."""
        if not self.count or self.count == 1:
            return False
        self.count = balanced(3 * self.count // 4, self._most)
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the lowest count among the ranks, which all then use. All ranks must call this together."""
        if self.count is None:
            return {}
        self.count = min(self._world.gather(self.count))
        return {"basis": self._basis, "count": self.count}

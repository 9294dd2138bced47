"""`task.capture`: the step and the optimiser as compiled graphs, and the way back where they cannot be."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from fairseq.tasks import FairseqTask
from torch import Tensor

from mert_plugin.config.run import RunConfig
from mert_plugin.optim.captured_adam import CapturedAdam
from mert_plugin.optim.clipping import Verdict
from mert_plugin.optim.fused_adam import FusedAdam
from mert_plugin.training.health import is_out_of_memory
from mert_plugin.training.step import compiled
from mert_plugin.training.world import World

logger = logging.getLogger(__name__)


class Capture:
    def __init__(self, run: RunConfig, world: World) -> None:
        self._world, self._clip_norm = world, run.optimization.clip_norm
        hindrances = {
            "task.strategy=fsdp": run.task.strategy == "fsdp",
            "model.random_codebook": run.model.random_codebook > 0,
        }
        for option in (option for option, is_set in hindrances.items() if is_set and run.task.capture):
            logger.warning("The step is not captured, since %s changes its graph as it runs.", option)
        self.is_on = run.task.capture and not any(hindrances.values())  # for passes; ranks may come to differ
        self.compiled_for: set[bool] = set()  # whether the pass is padded in time
        self._adam: CapturedAdam | None = None
        self._graph: Callable[..., Verdict] | None = None

    def take_over(self, optimizer: Any, task: Any) -> None:
        """The optimiser's step too, if it is plainly ours."""
        is_plain = type(optimizer) is FusedAdam and len(optimizer.param_groups) == 1
        if self.is_on and is_plain and type(task).optimizer_step is FairseqTask.optimizer_step:
            self._adam = CapturedAdam(optimizer, self._clip_norm)

    @contextmanager
    def falling_back(self) -> Iterator[None]:
        """Around compiling."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.is_on = False
            cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            logger.warning("The step could not be captured, and runs as it is: %s", cause[:300])

    @torch.no_grad()
    def optimizer_step(
        self, idle: Sequence[Tensor], upload: Callable[[Tensor], Tensor], loss: Tensor, scale: Tensor, halted: Tensor
    ) -> Verdict | None:
        """Clipping and Adam as one graph. None where there is none, which is so on all ranks or on none: its
        rounding is not the fused kernel's, and ranks would drift apart.
        """
        if self._adam is None:
            return None
        if self._graph is None:
            if self.is_on:
                with self.falling_back():  # a halted step, which changes nothing
                    self._graph = compiled(self._adam.forward, self._world.device)
                    grads, table = self._adam.inputs({id(weight) for weight in self._adam.weights})
                    self._graph(grads, upload(table), loss, scale, torch.ones_like(halted))
            if self._world.max([not self.is_on])[0] or self._graph is None:
                self._adam = None
                return None
        grads, table = self._adam.inputs({id(parameter) for parameter in idle})
        return self._graph(grads, upload(table), loss, scale, halted)

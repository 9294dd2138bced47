"""`task.capture`: compile the step and the optimiser as graphs, and fall back to eager mode if that fails."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from fairseq.tasks import FairseqTask
from torch import Tensor
from torch._functorch import config as functorch_config

from mert_plugin.config.run import RunConfig
from mert_plugin.models.heads import Head
from mert_plugin.training.distributed import World
from mert_plugin.training.health import is_out_of_memory
from mert_plugin.training.optimizers import CapturedAdam, FusedAdam, GradientCheck

logger = logging.getLogger(__name__)


class Compiled:
    """A function compiled to one full graph for each shape, and replayed as a CUDA graph on a GPU.

    After the first compiler error, or on reaching torch's recompilation limit, the function runs eagerly.
    """

    def __init__(self, title: str, function: Callable[..., Any], device: torch.device) -> None:
        self._title, self._function, self._device = title, function, device
        self._graphs: Callable[..., Any] | None = None
        self.has_failed = False

    def __call__(self, *arguments: Any) -> Any:
        if not self.has_failed:
            try:
                return self._compiled(*arguments)
            except Exception as error:
                self.give_up(error)
        return self._function(*arguments)  # raises again if the error was the function's own

    def _compiled(self, *arguments: Any) -> Any:
        if self._graphs is None:
            mode = "reduce-overhead" if self._device.type == "cuda" else None
            self._graphs = torch.compile(self._function, fullgraph=True, dynamic=False, mode=mode)
        # Or the backward pass would be compiled when it first runs, where other ranks may already be waiting for it.
        with functorch_config.patch(force_non_lazy_backward_lowering=True):
            return self._graphs(*arguments)

    def give_up(self, error: Exception) -> None:
        """Switch to eager mode with a warning. An out-of-memory error is raised again, for the trainer to handle."""
        if is_out_of_memory(error):
            raise error
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)[:300]
        if "Recompile" in type(error).__name__:
            cause = (
                "it was recompiled too often. If your code reads a Python value that keeps changing, such as the "
                "update number, keep that value in a buffer."
            )
        logger.warning("%s could not be captured, and runs in eager mode: %s", self._title, cause)
        self.has_failed = True


class Capture:
    def __init__(
        self, run: RunConfig, world: World, step: Compiled, heads: Iterable[Head], has_batch_norm: bool
    ) -> None:
        self._world, self._clip_norm, self._step = world, run.optimization.clip_norm, step
        conflicts = {
            "batch norm, whose statistics padding to a fixed shape would change": has_batch_norm,
            "task.strategy=fsdp": run.task.strategy == "fsdp",
            "model.random_codebook": run.model.random_codebook > 0,
            **{f"the {h.name} head": not h.can_be_captured or h.compares_clips for h in heads},
        }
        for option in (option for option, is_set in conflicts.items() if is_set and run.task.capture):
            logger.warning("The step is not captured, since it cannot be one fixed graph with %s.", option)
        self._is_wanted = run.task.capture and not any(conflicts.values())
        self.compiled_for: set[bool] = set()  # whether the pass is padded in time
        self._adam: CapturedAdam | None = None
        self._graph: Compiled | None = None

    @property
    def is_on(self) -> bool:
        """Whether passes run compiled on this rank. Ranks can differ, if compilation fails on only some."""
        return self._is_wanted and not self._step.has_failed

    def take_over(self, optimizer: Any, task: Any) -> None:
        """Compile the optimiser step too, if it is our own Adam and the task does not override `optimizer_step`."""
        is_plain = type(optimizer) is FusedAdam and len(optimizer.param_groups) == 1
        if self.is_on and is_plain and type(task).optimizer_step is FairseqTask.optimizer_step:
            self._adam = CapturedAdam(optimizer, self._clip_norm)

    def compile_in(self, run_pass: Callable[[], None]) -> None:
        """Compile the step in a trial pass, where a failure in the backward pass does no harm.

        torch records a CUDA graph on the second run, and replays it from the third.
        """
        try:
            for _ in range(3 if self._world.device.type == "cuda" else 1):
                run_pass()
        except Exception as error:
            if self._step.has_failed:  # so the step fails uncompiled too
                raise
            self._step.give_up(error)

    @torch.no_grad()
    def optimizer_step(
        self, idle: Sequence[Tensor], upload: Callable[[Tensor], Tensor], loss: Tensor, scale: Tensor, halted: Tensor
    ) -> GradientCheck | None:
        """Run clipping and Adam as one graph, or return None if there is no graph.

        Either all ranks use the graph or none does: it rounds differently from the fused kernel, so they would diverge.
        """
        if self._adam is None:
            return None
        if self._graph is None:
            self._graph = Compiled("The optimiser", self._adam.forward, self._world.device)
            if self.is_on:  # a halted step, which changes nothing
                grads, table = self._adam.inputs({id(weight) for weight in self._adam.weights})
                self._graph(grads, upload(table), loss, scale, torch.ones_like(halted))
            if self._world.max([not self.is_on or self._graph.has_failed])[0]:
                self._adam = None
                return None
        grads, table = self._adam.inputs({id(parameter) for parameter in idle})
        return self._graph(grads, upload(table), loss, scale, halted)

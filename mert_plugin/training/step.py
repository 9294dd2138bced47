"""The step, which is a pure function from a batch to its loss; its precision; and its capture as a graph."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from fairseq.optim.dynamic_loss_scaler import DynamicLossScaler
from fairseq.tasks import FairseqTask
from torch import Tensor, nn
from torch._functorch import config as functorch_config

from mert_plugin.config.run import RunConfig
from mert_plugin.core.errors import UserError
from mert_plugin.core.processes import cpu_has_bf16
from mert_plugin.data.batches import Batch
from mert_plugin.models.heads import Head
from mert_plugin.training.distributed import World
from mert_plugin.training.health import is_out_of_memory
from mert_plugin.training.optimizers import CapturedAdam, FusedAdam, Verdict

logger = logging.getLogger(__name__)


# A wrapper around `torch.compile` that falls back to eager mode instead of ending the run.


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


# The step: a pure function from a batch to the loss and the sums for the log.

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def as_vector(values: Sequence[Any], device: torch.device) -> Tensor:
    """Stack numbers and scalar tensors into one fp32 vector, without synchronising with the device."""
    tensors = [
        value.detach().reshape(()) if isinstance(value, Tensor) else torch.full((), value, device=device)
        for value in values
    ]
    return torch.stack([tensor if tensor.dtype == torch.float32 else tensor.float() for tensor in tensors])


class Step(nn.Module):
    """The model and criterion as one module, so that DDP or FSDP also covers a custom criterion's parameters."""

    def __init__(self, model: Any, criterion: Any, precision: str, device: torch.device) -> None:
        super().__init__()
        self.model, self.criterion, self.device = model, criterion, device
        self._dtype = DTYPES[precision]
        self.captured = Compiled("The step", self._compute, device)

    def _compute(self, batch: Batch) -> tuple[Tensor, tuple[str, ...], Tensor]:
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
            loss, sample_size, log = self.criterion(self.model, batch)
        return loss, tuple(log), as_vector([sample_size, *log.values()], self.device)

    def forward(
        self, batch: Batch, captured: bool = False, idle: Sequence[Tensor] = ()
    ) -> tuple[Tensor, tuple[str, ...], Tensor]:
        """Return the loss, the logging output's keys, and a vector of the sample size followed by their values.

        `idle` parameters get a zero gradient; otherwise DDP would wait for the device to learn that no rank used them.
        """
        if captured:
            torch.compiler.cudagraph_mark_step_begin()
            loss, keys, values = self.captured(batch)
            return loss, keys, values.clone()  # the next replay overwrites it
        loss, keys, values = self._compute(batch)
        return loss + 0 * torch.stack([p.flatten()[0] for p in idle]).sum() if idle else loss, keys, values


class CriterionCall(NamedTuple):
    """The criterion passed to the task's `train_step` and `valid_step`. It runs the real one inside `Step`."""

    criterion: Any
    model: Any
    step: Callable[[Batch], tuple[Tensor, tuple[str, ...], Tensor]]

    def __call__(self, model: Any, sample: Batch, reduce: bool = True) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        if model is not self.model:
            raise UserError("The criterion that `train_step` gets runs only the run's own model. Call others directly.")
        loss, keys, values = self.step(sample)
        sample_size, *logged = values.unbind()
        return loss, sample_size, dict(zip(keys, logged))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.criterion, name)


class ScaledBackward(NamedTuple):
    """The optimiser passed to `train_step`. Its `backward` applies the fp16 loss scale."""

    optimizer: Any
    scale: float

    def backward(self, loss: Tensor) -> None:
        self.optimizer.backward(loss if self.scale == 1 else loss * self.scale)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)


# The precision of matrix products. Weights, the waveform, targets and the loss stay in fp32.


class Precision:
    def __init__(self, run: RunConfig, device: torch.device, micro_batches: int) -> None:
        self.name = run.precision_on(torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None)
        if self.name == "bf16" and device.type == "cpu" and not cpu_has_bf16():
            logger.warning("This CPU has no bf16 instructions, so task.precision=fp32 would be faster.")
        self._scaler = None
        if self.name == "fp16":
            self._scaler = DynamicLossScaler(
                init_scale=run.common.fp16_init_scale,
                scale_window=run.common.fp16_scale_window or max(1, 2**14 // micro_batches),
                tolerance=run.common.fp16_scale_tolerance,
                threshold=run.common.threshold_loss_scale,
                min_loss_scale=run.common.min_loss_scale,
            )

    @property
    def loss_scale(self) -> float:
        return float(self._scaler.loss_scale) if self._scaler else 1.0

    def overflowed(self, gradient_norm: float) -> bool:
        """Update the loss scale. Return True if fp16 overflowed, in which case the update is skipped."""
        if self._scaler is None:
            return False
        try:
            self._scaler.check_overflow(gradient_norm)
        except OverflowError:
            return True
        except FloatingPointError:
            raise UserError(
                "The gradient overflows fp16 at any loss scale. Lower optimization.lr, or set task.precision=fp32."
            ) from None
        self._scaler.update()
        return False

    def state_dict(self) -> dict[str, Any]:
        if self._scaler is None:
            return {}
        return {name: value for name, value in vars(self._scaler).items() if name[0] == "_" or name == "loss_scale"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scaler is not None:
            vars(self._scaler).update(state)


# `task.capture`: compile the step and the optimiser as graphs, and fall back to eager mode if that fails.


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

    def rehearse(self, run_pass: Callable[[], None]) -> None:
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
    ) -> Verdict | None:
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

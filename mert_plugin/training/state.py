"""All that a run has built and learnt: set up from a checkpoint, and turned into one."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mert_plugin.checkpoints.format import CRITERION_PREFIX, LABEL_KEYS, Checkpoint
from mert_plugin.config.run import RunConfig
from mert_plugin.data.layout import shard_names
from mert_plugin.data.passes import Packer
from mert_plugin.data.schedule import Position, crop_limit
from mert_plugin.optim.captured_adam import CapturedAdam
from mert_plugin.optim.clipping import Verdict
from mert_plugin.optim.fused_adam import FusedAdam, local
from mert_plugin.training.health import is_out_of_memory
from mert_plugin.training.ledger import Entry
from mert_plugin.training.merging import Merging
from mert_plugin.training.parts import Parts
from mert_plugin.training.precision import Precision
from mert_plugin.training.rates import Rates
from mert_plugin.training.step import Step, compiled
from mert_plugin.training.strategies import STRATEGY_CLASSES, Buffers
from mert_plugin.training.world import World

logger = logging.getLogger(__name__)


class TrainingState:
    def __init__(self, run: RunConfig, world: World, parts: Parts, model: Any, criterion: Any, start: Checkpoint):
        """`model` and `criterion` have the weights of `start` already."""
        self.run, self.world, self.task, self.model, self.criterion = run, world, parts.task, model, criterion
        self.updates, self.epoch = start.updates, 0  # the epoch of the last update since this start
        self.position = Position.of(start.extra.get("train_iterator") or {"epoch": 1}).under(run.dataset.limits)
        self.precision = Precision(run, world.device, world.size * run.optimization.micro_batches(1))
        self.precision.load_state_dict(start.extra.get("loss_scaler", {}))
        self.step = Step(model, criterion, self.precision.name, world.device).to(world.device)
        self.captures = run.task.capture and self._can_capture()
        if run.model.compile and not self.captures:
            model.compile_layers()
        self.strategy = STRATEGY_CLASSES[run.task.strategy](self.step, world, run)
        self.buffers = Buffers(self.step, world)

        self.optimizer = parts.optimizer(self.strategy.parameters)
        self._local = self.strategy.share(self.optimizer)
        self.adam = self._local if isinstance(self._local, FusedAdam) else None
        self._load_optimizer(start)
        self._captured_adam: tuple[CapturedAdam, Callable[..., Verdict]] | None = None
        self.rates = Rates(parts.scheduler(self.optimizer), self.optimizer)
        self.rates.after(0)
        if start.scheduler and start.config["lr_scheduler"]["_name"] == run.config["lr_scheduler"]["_name"]:
            self.rates.load_state_dict(start.scheduler)
        self.rates.after(start.updates)

        # On a CPU, a run from before merging existed goes on as it began, and so stays exact.
        unmerged = {"count": 1} if start.updates and world.device.type == "cpu" else None
        self.merging = Merging(run, world, start.extra.get("merging", unmerged))
        split = self.task.corpus.split(shard_names(run.dataset.train_subset, run.task.sharding_data)[0])
        crop = min(crop_limit(split, run.dataset.limits), int(split.usable_samples(split.rows).max()))
        on_gpu = world.device.type == "cuda"
        self.packer = Packer(model.corruption, crop, run.dataset.limits.clips(crop), on_gpu or self.captures, on_gpu)

    def _load_optimizer(self, start: Checkpoint) -> None:
        name = type(self.optimizer).__name__
        if start.optimizer is not None and start.class_names[1] != name:
            logger.warning(
                "The optimiser was %s and is now %s, so its state starts afresh.", start.class_names[1], name
            )
        elif start.optimizer is not None:
            self.strategy.load_optimizer_state(self._local, start.optimizer)
            for group, stored in zip(self._local.param_groups, start.extra.get("optimizer_groups", ())):
                group.update(stored)

    def begin(self, epoch: int) -> None:
        """Before each update."""
        if epoch != self.epoch:
            self.epoch = epoch
            self.rates.begin_epoch(epoch, self.updates)
            self.task.begin_epoch(epoch, self.model)
        if not self.model.training:
            self.step.train()
        self.model.set_num_updates(self.updates)

    def take_back(self, entry: Entry) -> None:
        """To just after the batches of an update that, like all since, has not reached the weights."""
        self.updates, self.epoch, self.position = entry.update - 1, entry.epoch, entry.after
        self.rates.go_back(entry.rates)
        if self.adam is not None:
            self.adam.set_step_counts(entry.step_counts)

    def zero_gradients(self) -> None:
        for parameter in self.strategy.parameters:
            if not self.captures:
                parameter.grad = None
            elif parameter.grad is None:  # or it would become a graph's own output, which the next replay overwrites
                parameter.grad = torch.zeros_like(parameter)
        if self.captures:
            self.optimizer.optimizer.zero_grad(set_to_none=False)

    @property
    def unallocated_bytes(self) -> int:
        """What the first pass does not show: the state of an optimiser that makes it late, and a graph's own pool."""
        weights = sum(local(parameter).nbytes for parameter in self.strategy.parameters)
        graphs = torch.cuda.mem_get_info()[1] // 2 if self.captures and self.world.device.type == "cuda" else 0
        return weights * (1 if self.adam else 3) + graphs

    def _can_capture(self) -> bool:
        hindrances = {"task.strategy=fsdp": self.run.task.strategy == "fsdp"}
        hindrances["model.random_codebook"] = self.run.model.random_codebook > 0
        for option in (option for option, is_set in hindrances.items() if is_set):
            logger.warning("The step is not captured, since %s changes its graph as it runs.", option)
        return not any(hindrances.values())

    @contextmanager
    def falling_back(self) -> Iterator[None]:
        """Around compiling."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.captures = False
            cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            logger.warning("The step could not be captured, and runs as it is: %s", cause[:300])

    @torch.no_grad()
    def captured_step(
        self, idle: Sequence[Tensor], upload: Callable[[Tensor], Tensor], *sums: Tensor
    ) -> Verdict | None:
        """Clipping and Adam as one graph. None where there is no such graph."""
        if not self.captures or self.adam is not self.optimizer.optimizer or self.adam is None:
            return None
        if self._captured_adam is None:
            module = CapturedAdam(self.adam, self.run.optimization.clip_norm)
            self._captured_adam = module, compiled(module.forward, self.world.device)
        (module, graph), counts = self._captured_adam, self.adam.step_counts()
        with self.falling_back():
            grads, table = module.inputs({id(parameter) for parameter in idle})
            return graph(grads, upload(table), *sums)
        self.adam.set_step_counts(counts)
        return None

    def checkpoint(self, fresh: Checkpoint, extra: dict[str, Any]) -> Checkpoint:
        """Whole on rank 0, and a copy. All ranks must ask together."""
        tensors, optimizer = self.strategy.weights(), None
        if not self.run.checkpoint.no_save_optimizer_state:
            optimizer = self.strategy.optimizer_state(self._local)
            optimizer = {name: state for name, state in optimizer.items() if not self.adam or state["step"]}
        fixed = {"params", "param_names", *self._local.defaults}
        return dataclasses.replace(
            fresh,
            weights={name: tensor for name, tensor in tensors.items() if not name.startswith(CRITERION_PREFIX)},
            criterion={
                n.removeprefix(CRITERION_PREFIX): t for n, t in tensors.items() if n.startswith(CRITERION_PREFIX)
            },
            updates=self.updates,
            optimizer=optimizer,
            scheduler=self.rates.state_dict(),
            task_state={key: value for key, value in self.task.state_dict().items() if key not in LABEL_KEYS},
            class_names=(type(self.criterion).__name__, type(self.optimizer).__name__),
            extra={
                **extra,
                "train_iterator": self.position.state_dict(),
                "loss_scaler": self.precision.state_dict(),
                "merging": self.merging.state_dict(),
                "optimizer_groups": [{k: v for k, v in g.items() if k not in fixed} for g in self._local.param_groups],
            },
        )

"""The objects that the trainer updates: the model, the optimiser, the scheduler and their helpers."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from mert_plugin.config.run import RunConfig
from mert_plugin.data.batches import UpdateChoices
from mert_plugin.data.corpus.layout import shard_names
from mert_plugin.data.loading.passes import Packer
from mert_plugin.data.loading.schedule import crop_limit
from mert_plugin.optim.fused_adam import local
from mert_plugin.optim.muon import mark_matrices
from mert_plugin.training.average import Average
from mert_plugin.training.distributed.strategies import STRATEGY_CLASSES, Buffers
from mert_plugin.training.distributed.world import World
from mert_plugin.training.learning_rate import LearningRate
from mert_plugin.training.ledger import PendingUpdate
from mert_plugin.training.lifecycle.parts import Parts
from mert_plugin.training.lifecycle.run_state import RunState, storable
from mert_plugin.training.optimizer_state import OptimizerState
from mert_plugin.training.progress import Progress
from mert_plugin.training.reporting.throughput import Throughput
from mert_plugin.training.step.capture import Capture
from mert_plugin.training.step.merging import Merging
from mert_plugin.training.step.module import Step
from mert_plugin.training.step.precision import Precision


class TrainingState:
    """The trainer's own state. Logging, validation and saving are given only the parts that they need."""

    def __init__(
        self,
        run: RunConfig,
        world: World,
        parts: Parts,
        model: Any,
        criterion: Any,
        progress: Progress,
        run_state: RunState,
        head_updates: int,
    ) -> None:
        """`model` and `criterion` have their weights already. `run_state` restores the rest."""
        self.task, self.model, self.criterion, self.progress = parts.task, model, criterion, progress
        self._device, track = world.device, run_state.track
        self.precision = track(
            "precision", Precision(run, world.device, world.size * run.optimization.micro_batches(1))
        )
        self.step = Step(model, criterion, self.precision.name, world.device).to(world.device)
        self.capture = Capture(run, world, self.step.captured, model.loss_heads.values(), model.family.has_batch_norm)
        self.strategy = STRATEGY_CLASSES[run.task.strategy](self.step, world, run)
        self.throughput = Throughput(world, run.task.sample_rate)
        self.buffers = Buffers(self.step, world)

        mark_matrices(model)
        self.optimizer = parts.optimizer(self.strategy.parameters)
        saves_moments = not run.checkpoint.no_save_optimizer_state
        self.gated = track("optimizer", OptimizerState(self.optimizer, self.strategy, saves_moments)).gated
        self.capture.take_over(self.optimizer.optimizer, self.task)
        self.average = track("average", Average(run.ema, self.strategy)) if run.ema.store_ema else None
        rate = LearningRate(parts.scheduler(self.optimizer), self.optimizer, run, head_updates)
        self.learning_rate = track("learning_rate", rate)
        self.learning_rate.after(progress.updates)
        self.learning_rate.state_dict()  # a state that cannot be stored is refused now, rather than at the first save
        storable("task", self.task.state_dict())

        self.merging = track("merging", Merging(run, world, model.compares_clips))
        split = self.task.mixture.split(shard_names(run.dataset.train_subset, run.task.sharding_data)[0])
        crop = min(
            max(crop_limit(run.task, run.dataset.limits, epoch) for epoch in (1, *run.task.crop_schedule.changes)),
            int(split.usable_samples(split.rows).max()),
        )
        self._packer = Packer(
            model.corruption, crop, run.dataset.limits.clips(crop), False, world.device.type == "cuda"
        )

    @property
    def packer(self) -> Packer:
        return dataclasses.replace(self._packer, static=self.capture.is_on)

    def begin(self, epoch: int) -> None:
        """Prepare for an update in `epoch`."""
        if epoch != self.progress.epoch:
            self.progress.epoch = epoch
            self.learning_rate.begin_epoch(epoch, self.progress.updates)
            self.task.begin_epoch(epoch, self.model)
        if not self.model.training:
            self.step.train()
        self.model.set_num_updates(self.progress.updates)
        self.buffers.mark()

    def frozen_parameters(self, choices: UpdateChoices) -> list[Tensor]:
        """Return the parameters that the next update must not change."""
        idle = self.model.idle_parameters(choices)
        return (
            [*idle, *self.model.encoder_parameters()]
            if self.progress.updates < self.learning_rate.head_updates
            else idle
        )

    def undo_update(self, entry: PendingUpdate) -> None:
        """Undo a skipped update and all later ones, none of which changed the weights. Its batches stay consumed."""
        self.progress.updates, self.progress.epoch, self.progress.position = entry.update - 1, entry.epoch, entry.after
        self.learning_rate.go_back(entry.learning_rate)
        if self.gated is not None:
            self.gated.set_step_counts(entry.step_counts)

    def zero_gradients(self) -> None:
        for parameter in self.strategy.parameters:
            if not self.capture.is_on:
                parameter.grad = None
            elif parameter.grad is None:  # or it would become a graph's own output, which the next replay overwrites
                parameter.grad = torch.zeros_like(parameter)
        if self.capture.is_on:
            self.optimizer.optimizer.zero_grad(set_to_none=False)

    @property
    def unallocated_bytes(self) -> int:
        """The memory still to be allocated after the first pass: lazy optimiser state and the CUDA graphs' pool."""
        weights = sum(local(parameter).nbytes for parameter in self.strategy.parameters)
        graphs = torch.cuda.mem_get_info()[1] // 2 if self.capture.is_on and self._device.type == "cuda" else 0
        return weights * (1 if self.gated else 3) + graphs

"""The objects that the trainer updates: the model, the optimiser, the scheduler and their helpers."""

import dataclasses
import logging
from typing import Any

import torch
from fairseq.optim.dynamic_loss_scaler import DynamicLossScaler
from fairseq.optim.lr_scheduler.reduce_lr_on_plateau import ReduceLROnPlateauLRSchedule
from torch import Tensor

from mert_plugin.config.run import RunConfig, shard_names
from mert_plugin.config.sections import EmaOptions
from mert_plugin.core.errors import UserError
from mert_plugin.core.processes import cpu_has_bf16
from mert_plugin.data.batches import UpdateChoices
from mert_plugin.data.schedule import crop_limit
from mert_plugin.training.capture import Capture
from mert_plugin.training.checkpointing import RunState, storable
from mert_plugin.training.distributed import World
from mert_plugin.training.optimizers import SkippableOptimizer, local, mark_matrices
from mert_plugin.training.parts import Parts
from mert_plugin.training.passes import Merging, Packer
from mert_plugin.training.progress import PendingUpdate, Progress, Throughput
from mert_plugin.training.strategies import STRATEGY_CLASSES, Buffers, Replicated, on_host
from mert_plugin.training.trainer import Step

logger = logging.getLogger(__name__)

HEAD_SHARE = 0.05  # the largest share of a run in which only the new heads train


class LearningRate:
    """The learning rate, from any of fairseq's schedulers.

    With `task.train_hours`, the elapsed share of the time is passed to it as that share of `max_update`. While only the
    heads train, they get the peak learning rate; the encoder's warm-up begins afterwards.
    """

    def __init__(self, scheduler: Any, optimizer: Any, run: RunConfig, head_updates: int) -> None:
        self._scheduler, self._optimizer, self._run = scheduler, optimizer, run
        self.head_updates = head_updates  # the number of updates for which the encoder is frozen
        self._seconds = self._seconds_before = 0.0
        self.after(0)

    @property
    def current(self) -> float:
        return float(self._optimizer.get_lr())

    def _place(self, updates: int, seconds: float) -> float:
        hours = self._run.task.train_hours
        return min(1.0, seconds / 3600 / hours) * self._run.optimization.max_update if hours else updates

    def set_clock(self, seconds: float, updates: int) -> None:
        self._seconds_before, self._seconds = self._seconds, seconds
        if hours := self._run.task.train_hours:
            if seconds >= HEAD_SHARE * 3600 * hours:
                self.head_updates = min(self.head_updates, updates)
            self.after(updates)

    def decays_after(self, updates: int) -> bool:
        """Tell whether this is the last update before the decay, and so the last from which the run can be extended."""
        start = getattr(self._scheduler, "decay_start", -1)
        return bool(self._place(updates - 1, self._seconds_before) < start <= self._place(updates, self._seconds))

    def is_milestone(self, updates: int) -> bool:
        """Tell whether a milestone checkpoint is due. `task.stretch_milestones` spreads them over `train_hours`."""
        task, interval = self._run.task, self._run.checkpoint.save_interval_updates
        before, now = updates - 1.0, float(updates)
        if task.stretch_milestones:
            before, now = self._place(updates - 1, self._seconds_before), self._place(updates, self._seconds)
        return interval > 0 and before // interval < now // interval

    def begin_epoch(self, epoch: int, updates: int) -> None:
        self._scheduler.step_begin_epoch(epoch)
        self.after(updates)

    def after(self, updates: int) -> None:
        peak = self._run.optimization.lr[0]
        if updates < self.head_updates:
            self._optimizer.set_lr(peak)
            return
        self._scheduler.step_update(self._place(updates, self._seconds))
        if (since := updates - self.head_updates + 1) <= min(self.head_updates, self._run.warmup_updates):
            self._optimizer.set_lr(min(self.current, peak * since / min(self.head_updates, self._run.warmup_updates)))

    def end_epoch(self, epoch: int, updates: int, score: float | None) -> None:
        self._scheduler.step(epoch, score)
        self.after(updates)

    def forget_scores(self) -> None:
        """Make a schedule that follows the validation score start counting afresh."""
        if isinstance(self._scheduler, ReduceLROnPlateauLRSchedule):
            plateau = self._scheduler.lr_scheduler
            plateau.best, plateau.num_bad_epochs = plateau.mode_worse, 0

    def mark(self) -> tuple[dict[str, Any], float]:
        return dict(vars(self._scheduler)), self.current

    def go_back(self, mark: tuple[dict[str, Any], float]) -> None:
        vars(self._scheduler).update(mark[0])
        self._optimizer.set_lr(mark[1])

    def state_dict(self) -> dict[str, Any]:
        state = dict(self._scheduler.state_dict())
        # its state omits the learning rate and the patience
        if isinstance(self._scheduler, ReduceLROnPlateauLRSchedule):
            state["plateau"] = [self.current, self._scheduler.lr_scheduler.num_bad_epochs]
        name = self._run.config["lr_scheduler"]["_name"]
        return {"name": name, "scheduler": storable("scheduler", state), "head_updates": self.head_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the scheduler's state, unless it was saved by a different kind of scheduler."""
        self.head_updates, stored = state.get("head_updates", 0), state.get("scheduler")
        if not stored or state["name"] != self._run.config["lr_scheduler"]["_name"]:
            return
        self._scheduler.load_state_dict(stored)
        if isinstance(self._scheduler, ReduceLROnPlateauLRSchedule) and "plateau" in stored:
            rate, self._scheduler.lr_scheduler.num_bad_epochs = stored["plateau"]
            self._optimizer.set_lr(rate)


class OptimizerState:
    """Save and load the optimiser's state by parameter name, however it is sharded."""

    def __init__(self, optimizer: Any, strategy: Replicated, saves_moments: bool) -> None:
        """`optimizer` is a fairseq optimiser, which is adapted to `strategy` here."""
        self._optimizer, self._strategy, self._saves_moments = optimizer, strategy, saves_moments
        self._local = strategy.share(optimizer)
        self.skippable = self._local if isinstance(self._local, SkippableOptimizer) else None
        self._first_groups = [{k: repr(v) for k, v in g.items() if k != "params"} for g in self._local.param_groups]

    def state_dict(self) -> dict[str, Any]:
        by_name = None
        if self._saves_moments:
            every = self._strategy.optimizer_state(self._local)
            by_name = {name: state for name, state in every.items() if not self.skippable or state.get("step", 1)}
        groups = [  # some optimisers keep running values there; options come from the config
            {k: v for k, v in group.items() if k not in ("params", "lr") and (k not in first or repr(v) != first[k])}
            for group, first in zip(self._local.param_groups, self._first_groups)
        ]
        return {"name": type(self._optimizer).__name__, "state": by_name, **storable("optimiser", {"groups": groups})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("state") is None:
            return
        if (name := type(self._optimizer).__name__) != state["name"]:
            logger.warning("The optimiser was %s and is now %s, so its state is reset.", state["name"], name)
            return
        self._strategy.load_optimizer_state(self._local, state["state"])
        for optimizer in (self._optimizer.optimizer, self._local):  # under `zero` they are two
            for group, stored in zip(optimizer.param_groups, state.get("groups", ())):
                group.update(stored)


class Average:
    """The EMA of the weights, sharded as they are. As in fairseq, it copies them until `ema_start_update`."""

    def __init__(self, options: EmaOptions, strategy: Replicated) -> None:
        self._options, self._strategy, self._weights = options, strategy, dict(strategy.step.model.named_parameters())
        self._means = {name: weight.detach().clone() for name, weight in self._weights.items()}

    @torch.no_grad()
    def add(self, update: int, halted: Tensor) -> None:
        if update % self._options.ema_update_freq == 0:
            share = (1 - halted) * (1 if update < self._options.ema_start_update else 1 - self._options.ema_decay)
            for name, mean in self._means.items():
                local(mean).lerp_(local(self._weights[name]), share)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._means |= {
            name: self._strategy.place_like(w, state[name]) for name, w in self._weights.items() if name in state
        }

    def state_dict(self) -> dict[str, Tensor]:
        return {name: on_host(getattr(mean, "full_tensor", mean.detach)()) for name, mean in self._means.items()}


class Precision:
    """The precision of matrix products. Weights, the waveform, targets and the loss stay in fp32."""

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
        self.skippable_optimizer = track(
            "optimizer", OptimizerState(self.optimizer, self.strategy, saves_moments)
        ).skippable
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
        if self.skippable_optimizer is not None:
            self.skippable_optimizer.set_step_counts(entry.step_counts)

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
        return weights * (1 if self.skippable_optimizer else 3) + graphs

"""The training loop, and one update from top to bottom: `Trainer.update`.

A pass calls the task's `train_step`, so that a user's task can override it as in fairseq. The criterion and the
optimiser that it is given stand at the end of this file, beside `Step`, the module that DDP or FSDP wraps.

A normal update never waits for the device. The gradient is checked on the device, and once one is not finite the
optimiser stops changing the weights. The CPU finds out when it next reads the results, and rewinds to just after that
update's batches.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from fairseq.logging import metrics
from torch import Tensor, nn

from mert_plugin.config.run import RunConfig
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Batch, Dropped, UpdateChoices
from mert_plugin.data.schedule import DROPOUT_STREAM, UPDATE_STREAM, generator, seed_globals
from mert_plugin.training.capture import Compiled
from mert_plugin.training.distributed import World
from mert_plugin.training.feed import Feed, UpdateBatches
from mert_plugin.training.health import Health, TrainingFault, is_out_of_memory
from mert_plugin.training.optimizers import clip_and_check
from mert_plugin.training.passes import Packer, PassPlan, dropped_by_all
from mert_plugin.training.progress import METERS, PassLog, PendingUpdate, UpdateResult, read_updates

if TYPE_CHECKING:
    from mert_plugin.training.callbacks import Callbacks
    from mert_plugin.training.state import TrainingState

logger = logging.getLogger(__name__)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SYNCHRONOUS_UPDATES = 100  # after a non-finite update, this many are each checked at once


class Trainer:
    def __init__(self, run: RunConfig, world: World, state: TrainingState, feed: Feed) -> None:
        self.run, self.world, self.state, self.feed, self.progress = run, world, state, feed, state.progress
        self.health = Health(run.task, run.dataset.max_tokens, logs_warnings=self.world.rank == 0)
        self._upload = feed.upload
        self._halted = torch.zeros((), device=self.world.device)
        self._pending_updates: list[PendingUpdate] = []
        self._read_each_until = 0
        self._is_exchanging = False
        metrics.reset_meters(METERS)

    def train(self, callbacks: Callbacks) -> None:
        """Train until the run is finished. Raise `Stopped` if a stop was requested."""
        self.state.throughput.restart()
        taken = self.feed.take()
        due = callbacks.due(taken.error)
        while not callbacks.carry_out(due):
            try:
                self.update(taken)
                taken = self.feed.take()  # while the device works
                due = callbacks.due(taken.error)
                if (due or self._reads_at_once) and not self.read_results():
                    self.feed.go_back(self.progress.position, self.progress.updates)
                    taken = self.feed.take()
                    due = callbacks.due(taken.error)
            except TrainingFault as fault:
                due = callbacks.due(str(fault))

    def update(self, taken: UpdateBatches) -> None:
        state, world, run, update = self.state, self.world, self.run, self.progress.updates + 1

        # Draw the update's random choices, and note what it would take to undo it.
        state.begin(taken.epoch)
        choices, batches = self._draw(taken, update)
        entry = PendingUpdate(update, taken.epoch, taken.after, self._counts(batches, taken.waited_seconds))
        entry.learning_rate = state.learning_rate.mark()
        entry.step_counts = state.skippable_optimizer.step_counts() if state.skippable_optimizer else []
        if state.merging.count is None:
            self._choose_merging(taken.batches[0])

        # Accumulate the gradients over the passes. The last pass averages them over the ranks.
        while True:
            try:
                packer, entry.passes = state.packer, []
                plans = self._plan_passes(packer, batches or taken.batches[:1])
                state.zero_gradients()
                for index, (plan, is_compiled) in enumerate(plans):
                    self._seed(update, index * world.size + world.rank)
                    captured, is_last = is_compiled and state.capture.is_on, index == len(plans) - 1
                    entry.passes.append(self._pass(packer, plan, choices, captured, exchanges=is_last))
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if not self._make_room(update):  # out here, where the traceback no longer holds the activations
                self.progress.position = taken.after
                return
        self.progress.position = taken.after

        # Clip the gradient, and step the optimiser unless the gradient is not finite.
        idle = state.frozen_parameters(choices)
        loss, frames = world.sum(torch.stack([log.loss_and_size for log in entry.passes]).double().sum(dim=0))
        scale = frames * state.precision.loss_scale / world.size  # the ranks' sums over frames were averaged
        is_logged = run.common.log_interval > 0 and update % run.common.log_interval == 0
        layers = state.model.layer_parameters() if is_logged else []
        layer_norms = [state.strategy.squared_norm(own).sqrt() / scale for own in layers]
        check = state.capture.optimizer_step(idle, self._upload.tensor, loss, scale, self._halted)
        if check is None:
            for parameter in idle:
                parameter.grad = None
            check = clip_and_check(state.strategy.squared_norm(), loss, scale, self._halted, run.optimization.clip_norm)
            if state.skippable_optimizer is not None:
                state.skippable_optimizer.divisor, state.skippable_optimizer.halted = check.divisor, check.halted
                state.task.optimizer_step(state.optimizer, state.model, self.progress.updates)
            elif not check.halted:  # other optimisers cannot skip a step on the device
                self._seed(update)
                state.optimizer.multiply_grads(1 / float(check.divisor))
                state.task.optimizer_step(state.optimizer, state.model, self.progress.updates)
        self._halted = check.halted.clone()
        state.buffers.keep(self._halted)
        if state.average is not None:
            state.average.add(update, self._halted)
        if (every := run.common.empty_cache_freq) > 0 and update % every == 0:
            torch.cuda.empty_cache()

        # The results stay on the device until `read_results`.
        entry.norms = torch.stack([check.norm, *layer_norms])
        self._pending_updates.append(entry)
        self.progress.updates = update
        state.learning_rate.after(update)

    def _pass(self, packer: Packer, plan: PassPlan, choices: UpdateChoices, captured: bool, exchanges: bool) -> PassLog:
        """Run one forward and backward pass through the task's `train_step`."""
        state, strategy, batch = self.state, self.state.strategy, packer.pack(plan.rendered(self._upload.raw))
        idle: list[Tensor] = []
        if exchanges and strategy.is_ddp and not captured:
            idle = state.model.idle_parameters(choices._replace(dropped_layers=plan.unused_layers))
        dropped: Dropped = ()
        if self.run.model.encoder_layerdrop:
            dropped = plan.dropped_layers(state.model.family.layers, captured, strategy.every_pass_communicates)
        choices = (UpdateChoices() if captured else choices)._replace(dropped_layers=dropped)

        def step(batch: Batch) -> Any:
            result = strategy.wrapped(batch, captured, idle)
            self._is_exchanging = exchanges and strategy.is_ddp
            return result

        with strategy.exchanging(exchanges):
            loss, sample_size, log = state.task.train_step(
                self._upload.batch(batch.replace(choices=choices)),
                state.model,
                CriterionCall(state.criterion, state.model, step),
                ScaledBackward(state.optimizer, state.precision.loss_scale),
                self.progress.updates,
                ignore_grad=batch.filler,
            )
        self._is_exchanging = False
        values = as_vector([loss, sample_size, *log.values()], self.world.device)
        loss_and_size, logged = (values * 0 if batch.filler else values).split([2, len(log)])
        return PassLog(tuple(log), loss_and_size, logged, batch.names)

    def _plan_passes(self, packer: Packer, batches: list[Batch]) -> list[tuple[PassPlan, bool]]:
        """Merge the micro-batches into passes, and tell for each whether it is compiled."""
        merged = min(self.state.merging.count or 1, self.run.optimization.micro_batches(self.progress.epoch))
        plans = packer.plan(batches, merged)
        if self.state.strategy.every_pass_communicates:
            (most,) = self.world.max([len(plans)])
            plans += [packer.whole(batches[0].replace(filler=True))] * (most - len(plans))
        return [(plan, self._compile_for(plan, merged)) for plan in plans]

    def _draw(self, taken: UpdateBatches, update: int) -> tuple[UpdateChoices, list[Batch]]:
        """Return the update's choices, and this rank's real micro-batches, each with its own LayerDrop.

        Every rank draws for all micro-batches, so the draws do not depend on the world size, and all ranks know which
        layers the whole update leaves out.
        """
        model, rng = self.state.model, generator(self.run.common.seed, UPDATE_STREAM, update)
        each = [shared := model.choose(rng)] * taken.micro_batches
        if self.run.model.encoder_layerdrop and not self.run.task.layerdrop_per_update:
            each[1:] = [shared._replace(dropped_layers=model.dropped_layers(rng)) for _ in each[1:]]
        own = zip(taken.batches, each[self.world.rank :: self.world.size])  # a filler comes last, and has no draw
        return shared._replace(dropped_layers=dropped_by_all(each)), [batch.replace(choices=c) for batch, c in own]

    def _seed(self, update: int, *place: int) -> None:
        seed = int(generator(self.run.common.seed, DROPOUT_STREAM, update, *place).integers(2**62))
        seed_globals(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    # The results.

    @property
    def _reads_at_once(self) -> bool:
        return (
            self.state.precision.name == "fp16"
            or self.state.skippable_optimizer is None
            or self.progress.updates <= self._read_each_until
        )

    def read_results(self) -> bool:
        """Wait for the device and add the pending updates to the meters. Return False if an update was undone."""
        entries, self._pending_updates, all_applied = self._pending_updates, [], True
        for result in read_updates(entries, self.world) if entries else ():
            self.health.clips_read(int(result.counts["clips"]), int(result.counts["failed_clips"]))
            if not self._account(result):
                self.state.undo_update(result.entry)
                self._halted, all_applied = torch.zeros_like(self._halted), False
                break
        self.health.check_clips()
        return all_applied

    def _account(self, result: UpdateResult) -> bool:
        """Check and log one update's result. Return False if the update was skipped."""
        state, update, norm = self.state, result.entry.update, result.norm
        if math.isfinite(result.loss) and state.precision.overflowed(norm):
            logger.info("fp16 overflowed at update %d; the loss scale is now %g.", update, state.precision.loss_scale)
            return False
        if not math.isfinite(result.loss + norm):
            own = [clip for log in result.entry.passes for clip in log.clips]
            self.health.not_finite(
                update, result.suspects or [clip for clips in self.world.gather(own) for clip in clips]
            )
            self._read_each_until = update + SYNCHRONOUS_UPDATES
            return False
        self.health.updated(update, norm, result.log)
        state.throughput.add(result.counts)
        with metrics.aggregate(METERS, new_root=True):
            state.task.reduce_metrics([result.log], state.criterion)
            metrics.log_scalar("gnorm", norm)
            for layer, layer_norm in enumerate(result.layer_norms):
                metrics.log_scalar(f"gnorm/layer_{layer}", layer_norm)
            metrics.log_scalar("clip", 100.0 * (0 < self.run.optimization.clip_norm < norm + 1e-6))
        return True

    def _counts(self, batches: list[Batch], waited_seconds: float) -> dict[str, float]:
        for batch in batches:
            for failure in batch.failures:
                logger.warning("Replaced the clip %s.", failure)
        return {
            "clips": sum(len(batch.source) for batch in batches),
            "failed_clips": sum(len(batch.failures) for batch in batches),
            "samples": sum(int(batch.clip_samples.sum()) for batch in batches),
            "flops": sum(self.state.model.flops(batch, batch.choices) for batch in batches),
            "waited_seconds": waited_seconds,
        }

    # The size of a pass, and its capture.

    def _trial_pass(self, packer: Packer, plan: PassPlan, captured: bool = False) -> None:
        """Run a trial pass that changes no weights or buffers."""
        try:
            self.state.zero_gradients()
            self._pass(packer, plan, UpdateChoices(), captured, exchanges=False)
        finally:
            self.state.buffers.restore()

    def _choose_merging(self, example: Batch) -> None:
        """Choose the micro-batches per pass. Trial passes are padded to full size, however short `example` is."""
        state, example = self.state, example.replace(filler=False)
        packer = dataclasses.replace(state.packer, static=True)
        samples = packer.batch_clips * packer.crop_samples
        flops = state.model.flops(example, UpdateChoices()) * samples / example.source.numel()

        def trial_pass(merged: int) -> None:
            self._trial_pass(packer, packer.plan([example] * merged * packer.batch_clips, merged)[0])

        state.merging.choose(
            flops, samples, trial_pass, state.unallocated_bytes, state.strategy.every_pass_communicates
        )

    def _compile_for(self, plan: PassPlan, merged: int) -> bool:
        """Tell whether this pass runs compiled, as full-size passes do. The first is compiled in a trial pass."""
        capture, packer = self.state.capture, self.state.packer
        if not capture.is_on or not packer.is_full(plan, merged) or plan.parts[0][0].filler:
            return False
        is_padded = any(batch.clip_samples[rows].min() < plan.samples for batch, rows in plan.parts)
        if is_padded not in capture.compiled_for:
            capture.compile_in(lambda: self._trial_pass(packer, plan, captured=True))
            capture.compiled_for.add(is_padded)
        return True

    def _make_room(self, update: int) -> bool:
        """Recover from running out of memory. Return True to retry with smaller passes, or False to skip the update."""
        state, merged = self.state, self.state.merging.count or 1
        if self.world.size > 1 and (self._is_exchanging or state.strategy.every_pass_communicates):
            fix = f"set optimization.merge_batches={3 * merged // 4}" if merged > 1 else "lower dataset.max_tokens"
            raise UserError(
                f"Out of memory at update {update}, while the ranks exchanged gradients. Start again; {fix}."
            )
        state.optimizer.zero_grad()
        state.buffers.restore()
        torch.cuda.empty_cache()
        self.state.capture.compiled_for.clear()
        can_retry = not self._is_exchanging and not state.strategy.every_pass_communicates
        if can_retry and state.merging.lower():
            logger.warning(
                "Out of memory at update %d. Passes now merge %d micro-batches.", update, state.merging.count
            )
            return True
        self.health.out_of_memory(update, can_skip=can_retry and self.world.size == 1)
        return False


class Step(nn.Module):
    """A pure function from a batch to the loss and the sums for the log.

    It holds the model and the criterion, so that DDP or FSDP also covers a custom criterion's parameters.
    """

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


def as_vector(values: Sequence[Any], device: torch.device) -> Tensor:
    """Stack numbers and scalar tensors into one fp32 vector, without synchronising with the device."""
    tensors = [
        value.detach().reshape(()) if isinstance(value, Tensor) else torch.full((), value, device=device)
        for value in values
    ]
    return torch.stack([tensor if tensor.dtype == torch.float32 else tensor.float() for tensor in tensors])

"""One update. fairseq's `Trainer` keeps the update count and the learning rate; the step itself is replaced."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq.logging import metrics
from fairseq.optim import lr_scheduler
from fairseq.trainer import Trainer
from torch import Tensor

from mert_plugin.config.run import RunConfig
from mert_plugin.data.batches import Batch
from mert_plugin.data.schedule import DROPOUT_STREAM, UPDATE_STREAM, generator
from mert_plugin.models.flops import FlopCounter
from mert_plugin.models.pretrainer import UpdateChoices
from mert_plugin.optim.mert_adam import MertAdam
from mert_plugin.training.feed import Feed
from mert_plugin.training.health import Health, is_out_of_memory
from mert_plugin.training.precision import Precision
from mert_plugin.training.strategies import STRATEGY_CLASSES
from mert_plugin.training.throughput import Throughput
from mert_plugin.training.world import World

logger = logging.getLogger(__name__)


class MertTrainer(Trainer):
    feed: Feed

    def __init__(self, cfg: Any, task: Any, model: Any, criterion: Any, run: RunConfig, world: World) -> None:
        alone = copy.deepcopy(cfg)  # so that fairseq wraps nothing and gathers nothing
        alone.distributed_training.distributed_world_size = 1
        super().__init__(alone, task, model, criterion)
        self.run, self.world = run, world
        self.precision = Precision(run, world.device, world.size * run.update_freq[0])
        self.health = Health(run.task, run["dataset.max_tokens"], speaks=world.rank == 0)
        self.throughput = Throughput(world, run.task.sample_rate)
        self._flops = FlopCounter(model)
        # Wishes such as "stop" ride along with the sums of each update, so all ranks act on them at the same update.
        self.wishes: Callable[[], dict[str, bool]] = dict
        self.granted: set[str] = set()

    def distribute(self) -> None:
        """Call once the weights are loaded."""
        if self.run.model.compile:
            self._model.compile_layers()
        bucket_mb = self.run["distributed_training.bucket_cap_mb"]
        self.strategy = STRATEGY_CLASSES[self.run.task.strategy](self._model, self.world, bucket_mb)
        parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = MertAdam(self.cfg.optimizer, parameters, sharded=self.strategy.shards_optimizer)
        self._lr_scheduler = lr_scheduler.build_lr_scheduler(self.cfg.lr_scheduler, self._optimizer)
        self._lr_scheduler.step_update(0)

    def get_train_iterator(self, epoch: int, **unused: Any) -> Feed:
        return self.feed

    def train_step(self, samples: Sequence[Batch], raise_oom: bool = False) -> dict[str, float] | None:
        """Returns the sums over all ranks, or None if the update was skipped."""
        update, world = self.get_num_updates() + 1, self.world
        self.feed.advance(len(samples))
        choices = self._model.choose(generator(self.run["common.seed"], UPDATE_STREAM, update))
        real = [sample for sample in samples if not sample["filler"]]
        for sample in real:
            for failure in sample["failures"]:
                logger.warning("Replaced the clip %s.", failure)
        batch_sums = self._try_backward(samples, update, choices)
        if batch_sums is None:
            self.granted = {name for name, wished in self.wishes().items() if wished}
            return None

        wishes = self.wishes()
        counts = {
            "clips": sum(len(sample["source"]) for sample in real),
            "failed_clips": sum(len(sample["failures"]) for sample in real),
            "samples": sum(sample["source"].numel() for sample in real),
            "flops": sum(self._flops(s["source"].shape, len(s["draws"].masked), choices) for s in real),
            "waited_seconds": self.feed.waited_seconds,
            **wishes,
        }
        self.feed.waited_seconds = 0.0
        on_host = torch.tensor(list(counts.values()), dtype=torch.float64).to(world.device, non_blocking=True)
        vector = torch.cat([batch_sums.sum(dim=0), self.strategy.squared_norm_share()[None], on_host])
        keys = [*self._criterion.objective.keys, "squared_norm", *counts]
        sums = dict(zip(keys, world.sum(vector).tolist()))  # the one wait for the device in an update
        self.granted = {name for name in wishes if sums[name]}
        self.health.clips_read(int(sums["clips"]), int(sums["failed_clips"]))

        # The ranks' gradients were averaged, and the loss is a sum over frames.
        divisor = sums["sample_size"] * self.precision.loss_scale / world.size
        norm = math.sqrt(sums["squared_norm"]) / divisor
        if math.isfinite(sums["loss"]) and self.precision.overflowed(norm):
            logger.info("fp16 overflowed at update %d; the loss scale is now %g.", update, self.precision.loss_scale)
            return None
        if not math.isfinite(sums["loss"] + norm):
            self.health.not_finite(update, self._suspects(samples, batch_sums))
            return None
        clip_norm = self.run["optimization.clip_norm"]
        clipping = max(1.0, (norm + 1e-6) / clip_norm) if clip_norm > 0 else 1.0
        self._optimizer.optimizer.step(grad_divisor=divisor * clipping)
        self.set_num_updates(update)
        self._account(update, norm, clipping > 1, sums)
        return sums

    def _try_backward(self, samples: Sequence[Batch], update: int, choices: UpdateChoices) -> Tensor | None:
        try:
            return self._backward(samples, update, choices)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        self._optimizer.zero_grad()
        torch.cuda.empty_cache()
        # With a process group the exchange of gradients is half done, and cannot be taken back.
        self.health.out_of_memory(update, can_skip=not torch.distributed.is_initialized())
        return None

    def _backward(self, samples: Sequence[Batch], update: int, choices: UpdateChoices) -> Tensor:
        """Accumulates the gradients. Returns the sums of each micro-batch, [micro-batches, keys]."""
        device = self.world.device
        dropout = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        if not self._model.training:
            self._model.train()
        self._optimizer.zero_grad()
        sums = []
        for index, sample in enumerate(samples):
            place = index * self.world.size + self.world.rank
            dropout.manual_seed(int(generator(self.run["common.seed"], DROPOUT_STREAM, update, place).integers(2**62)))
            weight = 0.0 if sample["filler"] else 1.0
            with self.strategy.micro_batch(is_last=index == len(samples) - 1):
                with self.precision.autocast():
                    loss, _, output = self._criterion(self.strategy.wrapped, {**sample, "choices": choices})
                (loss * (weight * self.precision.loss_scale)).backward()
            sums.append(output["sums"] * weight)
        return torch.stack(sums).double()

    def _suspects(self, samples: Sequence[Batch], batch_sums: Tensor) -> list[str]:
        """The clips of the micro-batches whose loss is not finite; all, if only the gradient is at fault."""
        mine = [(sample["names"], finite) for sample, finite in zip(samples, batch_sums[:, 0].isfinite().tolist())]
        every = [batch for batches in self.world.gather(mine) for batch in batches]
        return [name for names, _ in [batch for batch in every if not batch[1]] or every for name in names]

    def _account(self, update: int, norm: float, clipped: bool, sums: dict[str, float]) -> None:
        self.health.updated(update, norm, sums)
        self.throughput.add(sums)
        self._criterion.log(sums)
        metrics.log_scalar("gnorm", norm)
        metrics.log_scalar("clip", 100.0 * clipped)
        metrics.log_scalar("bsz", sums["clips"])
        if self.precision.name == "fp16":
            metrics.log_scalar("loss_scale", self.precision.loss_scale, weight=0)
        if (every := self.run["common.empty_cache_freq"]) > 0 and update % every == 0:
            torch.cuda.empty_cache()

"""Supplies a run's training batches, one update at a time."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mert_plugin.config.run import RunConfig
from mert_plugin.config.sections import BatchLimits
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Batch, RawAudio
from mert_plugin.data.crops import announcer
from mert_plugin.data.loader import Loader
from mert_plugin.data.schedule import BatchOrder, Epoch, Position, crop_limit, shard_of
from mert_plugin.training.distributed import World

# Copy batches from the CPU to the device asynchronously.


class Uploader:
    """Copies from pinned memory, on a stream beside the computation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._audio_copied: Any = None  # an event

    def tensor(self, tensor: Tensor) -> Tensor:
        if self._stream is None or not tensor.is_cpu:
            return tensor
        return (tensor if tensor.is_pinned() else tensor.pin_memory()).to(self._device, non_blocking=True)

    def _each(self, map_tensors: Callable[[Callable[[Tensor], Tensor]], Any]) -> Any:
        assert self._stream is not None
        computation = torch.cuda.current_stream(self._device)

        def upload(tensor: Tensor) -> Tensor:
            if (copy := self.tensor(tensor)) is not tensor:
                copy.record_stream(computation)
            return copy

        with torch.cuda.stream(self._stream):
            uploaded = map_tensors(upload)
        computation.wait_stream(self._stream)
        return uploaded

    def raw(self, raw: RawAudio) -> RawAudio:
        if self._stream is not None:
            raw = self._each(raw.map)
            self._audio_copied = self._stream.record_event()
        return raw

    def batch(self, batch: Batch) -> Batch:
        """Render the batch's audio and move all its tensors to the device."""
        batch = batch.rendered(self.raw)
        return batch if self._stream is None else self._each(batch.map)

    def finish(self) -> None:
        """Wait for the raw audio's copy, before the loader reuses its memory.

        The copy began before the pass that has been queued since, so it has normally finished.
        """
        if self._audio_copied is not None and not self._audio_copied.query():
            self._audio_copied.synchronize()


_MOST_BATCH_SAMPLES = 1 << 27  # the buffer size if the config sets no limit; larger batches take a slower path


class UpdateBatches(NamedTuple):
    """One rank's micro-batches for one update. Their raw audio is valid until the next `take`."""

    batches: list[Batch]
    epoch: int
    after: Position  # the run's position once all ranks have trained on their batches
    waited_seconds: float
    micro_batches: int = 0  # of all ranks together, without fillers
    error: str | None = None  # why the batches could not be read


def batch_samples(run: RunConfig, limits: BatchLimits, epochs: Iterable[int | None]) -> int:
    """Return the most samples that a micro-batch can hold in these training epochs. None stands for validation."""
    crop = max(crop_limit(run.task, limits, epoch) for epoch in epochs)
    return min(limits.max_tokens or crop * limits.clips(crop), _MOST_BATCH_SAMPLES)


class Feed:
    """Reads batches with one loader for the whole run. Its stateless workers prefetch across epochs and shards."""

    def __init__(self, run: RunConfig, world: World, task: Any, position: Position, updates: int) -> None:
        self._run, self._world, self._task, self._limits = run, world, task, run.dataset.limits
        self.upload = Uploader(world.device)
        self._open(position, updates)

    def _open(self, position: Position, updates: int) -> None:
        self._lengths: dict[int, int] = {}
        first = self._plan(position)
        if not len(first):  # the corpus has shrunk since the checkpoint
            first = self._plan(Position(position.epoch + 1))
        run, uses = self._run, self._run.task.reuse_crops
        self._position = dataclasses.replace(first.position, uses=min(first.position.uses, uses - 1))
        self._loaded: list[list[Batch]] = []  # each micro-batch of the update, once for each reuse of its crops
        self._loader = Loader(
            self._task.make_batches,
            self._orders(first, updates - self._position.uses),
            run.dataset.num_workers,
            uses * batch_samples(run, self._limits, (1, *run.task.crop_schedule.changes)),
            held=max(run.optimization.update_freq),
            ahead=run.dataset.data_buffer_size,
            pins=self._world.device.type == "cuda",
            announce=announcer(self._task.mixture, self._task.corruption),
        )

    def go_back(self, position: Position, updates: int) -> None:
        self.close()
        self._open(position, updates)

    def _plan(self, position: Position) -> Epoch:
        run, seed = self._run, self._run.common.seed
        shards, shuffled = run.task.sharding_data, run.task.load_random_data_shard
        name = shard_of(run.dataset.train_subset, shards, shuffled, seed, position.epoch)
        plan = Epoch(name, self._task.mixture.split(name), seed, position.under(self._limits))
        self._lengths[position.epoch] = len(plan)
        return plan

    def _orders(self, first: Epoch, updates: int) -> Iterator[BatchOrder]:
        later = (self._plan(Position(epoch)) for epoch in itertools.count(first.position.epoch + 1))
        uses = self._run.task.reuse_crops
        for plan in itertools.chain([first], later):
            steps, in_update = plan.steps(self._world.size), self._run.optimization.micro_batches(plan.position.epoch)
            for step in range(steps):
                yield plan.order(step, self._world.rank, self._world.size, updates + step // in_update * uses)
            updates += -(-steps // in_update) * uses

    def _load(self, epoch: int) -> list[list[Batch]]:
        """Load one update's micro-batches. The last update of an epoch may have fewer."""
        self.upload.finish()
        self._loader.release()
        first = next(self._loader)  # this plans the epoch, if prefetching has not done so yet
        steps = min(self._run.optimization.micro_batches(epoch), -(-self._lengths[epoch] // self._world.size))
        return [first, *itertools.islice(self._loader, steps - 1)]

    def take(self) -> UpdateBatches:
        """Return the next update's batches. `task.reuse_crops` consecutive updates share the same crops."""
        epoch, use, start = self._position.epoch, self._position.uses, time.perf_counter()
        try:
            self._loaded = self._loaded or self._load(epoch)
        except UserError as error:
            return UpdateBatches([], epoch, self._position, 0.0, error=str(error))
        batches = [uses[use] for uses in self._loaded]
        count = min(len(batches) * self._world.size, self._lengths[epoch])
        if use + 1 < self._run.task.reuse_crops:
            self._position = dataclasses.replace(self._position, uses=use + 1)
        else:
            self._move_on(len(batches) * self._world.size)
        return UpdateBatches(batches, epoch, self._position, time.perf_counter() - start, count)

    def _move_on(self, batches: int) -> None:
        epoch, self._loaded = self._position.epoch, []
        self._lengths[epoch] -= batches
        if self._lengths[epoch] > 0:
            self._position = self._position.after(batches)
        else:
            self._position = Position(epoch + 1).under(self._limits)
            del self._lengths[epoch]

    def close(self) -> None:
        self.upload.finish()
        self._loader.close()

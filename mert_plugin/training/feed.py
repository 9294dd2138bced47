"""The training batches of a run, an update at a time."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from mert_plugin.config.run import RunConfig
from mert_plugin.data.batches import Batch
from mert_plugin.data.loader import Loader
from mert_plugin.data.schedule import BatchOrder, Epoch, Position, shard_of
from mert_plugin.errors import UserError
from mert_plugin.training.world import World


class UpdateBatches(NamedTuple):
    """One rank's micro-batches for one update."""

    batches: list[Batch]
    epoch: int
    after: Position  # of the run, once all ranks have trained on theirs
    waited_seconds: float
    error: str | None = None  # why they could not be read


class Feed:
    """One loader serves the whole run: its workers read ahead across epochs and shards, and keep no state."""

    def __init__(self, run: RunConfig, world: World, task: Any, position: Position, updates: int) -> None:
        self._run, self._world, self._task, self._limits = run, world, task, run.dataset.limits
        self._open(position, updates)

    def _open(self, position: Position, updates: int) -> None:
        self._lengths: dict[int, int] = {}
        first = self._plan(position)
        if not len(first):  # the corpus has shrunk since the checkpoint
            first = self._plan(Position(position.epoch + 1))
        self._position, dataset = first.position, self._run.dataset
        ahead = max(dataset.data_buffer_size, self._run.optimization.micro_batches(first.position.epoch))
        self._loader = Loader(self._task.make_batch, self._orders(first, updates), dataset.num_workers, ahead)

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
        for plan in itertools.chain([first], later):
            steps, in_update = plan.steps(self._world.size), self._run.optimization.micro_batches(plan.position.epoch)
            for step in range(steps):
                yield plan.order(step, self._world.rank, self._world.size, updates + step // in_update)
            updates += -(-steps // in_update)

    def take(self) -> UpdateBatches:
        """An update ends with its epoch, and may then be smaller."""
        epoch, size, start = self._position.epoch, self._world.size, time.perf_counter()
        try:
            batches = [next(self._loader)]  # which has the epoch planned, if the workers have not asked for it yet
            steps = min(self._run.optimization.micro_batches(epoch), -(-self._lengths[epoch] // size))
            batches += itertools.islice(self._loader, steps - 1)
        except UserError as error:
            return UpdateBatches([], epoch, self._position, 0.0, str(error))
        self._lengths[epoch] -= steps * size
        if self._lengths[epoch] > 0:
            self._position = self._position.after(steps * size)
        else:
            self._position = Position(epoch + 1).under(self._limits)
            del self._lengths[epoch]
        return UpdateBatches(batches, epoch, self._position, time.perf_counter() - start)

    def close(self) -> None:
        self._loader.close()

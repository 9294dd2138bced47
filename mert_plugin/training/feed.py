"""The training batches of a run, in the shape of fairseq's epoch iterator."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

from mert_plugin.config.run import RunConfig
from mert_plugin.data.batches import Batch, BatchMaker
from mert_plugin.data.loader import Loader
from mert_plugin.data.schedule import BatchLimits, BatchOrder, Epoch, Position, shard_of
from mert_plugin.training.world import World


def batch_limits(run: RunConfig, suffix: str = "") -> BatchLimits:
    sizes = (run[f"dataset.{key}{suffix}"] or run[f"dataset.{key}"] for key in ("max_tokens", "batch_size"))
    return BatchLimits(*sizes, run["dataset.required_batch_size_multiple"])  # type: ignore[call-arg]


@dataclass
class _Sized:
    items: Iterator[Batch]
    count: int

    def __iter__(self) -> Iterator[Batch]:
        return self.items

    def __len__(self) -> int:
        return self.count


class Feed:
    """One loader serves the whole run: its workers read ahead across epochs and shards, and keep no state."""

    def __init__(self, run: RunConfig, world: World, maker: BatchMaker, position: Position) -> None:
        self._run, self._world, self._maker, self._limits = run, world, maker, batch_limits(run)
        self.position = position.under(self._limits)
        self.waited_seconds = 0.0
        self._left = 0
        self._lengths: dict[int, int] = {}
        self._first = self._plan(self.position)
        if not len(self._first):  # the corpus has shrunk since the checkpoint
            self.position = Position(position.epoch + 1).under(self._limits)
            self._first = self._plan(self.position)
        self.epoch = self.position.epoch
        self._loader = Loader(
            maker, self._orders(), run["dataset.num_workers"], world.device, run["dataset.data_buffer_size"] or 0
        )

    def _plan(self, position: Position) -> Epoch:
        run, seed = self._run, self._run["common.seed"]
        shards, shuffled = run.task.sharding_data, run.task.load_random_data_shard
        name = shard_of(run["dataset.train_subset"], shards, shuffled, seed, position.epoch)
        plan = Epoch(name, self._maker.corpus.split(name), seed, position.under(self._limits))
        self._lengths[position.epoch] = len(plan)
        return plan

    def _orders(self) -> Iterator[BatchOrder]:
        later = (self._plan(Position(epoch)) for epoch in itertools.count(self.epoch + 1))
        for plan in itertools.chain([self._first], later):
            for step in range(plan.steps(self._world.size)):
                yield plan.order(step, self._world.rank, self._world.size)

    @property
    def next_epoch_idx(self) -> int:
        return self.position.epoch

    def next_epoch_itr(self, **unused: object) -> _Sized:
        self.epoch = self.position.epoch
        first = self._next()  # which has the epoch planned, if the workers have not asked for it yet
        self._left = self._lengths.pop(self.epoch)
        steps = -(-self._left // self._world.size)
        return _Sized(itertools.chain([first], (self._next() for _ in range(steps - 1))), steps)

    def _next(self) -> Batch:
        start = time.perf_counter()
        batch = next(self._loader)
        self.waited_seconds += time.perf_counter() - start
        return batch

    def advance(self, steps: int) -> None:
        """Note that every rank has used `steps` more batches."""
        batches = steps * self._world.size
        self._left -= batches
        self.position = self.position.after(batches) if self._left > 0 else Position(self.epoch + 1).under(self._limits)

    def close(self) -> None:
        self._loader.close()

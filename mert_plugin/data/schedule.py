"""Which clips make which batch. It follows from the seed and the position alone, never from the number of ranks."""

import itertools
import random
from array import array
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from mert_plugin.config.run import shard_names
from mert_plugin.config.sections import BatchLimits
from mert_plugin.config.task import TaskOptions
from mert_plugin.data.corpus import in_chunks
from mert_plugin.data.mixture import AnySplit

# Keeps the random streams of different purposes apart.
SHARD_STREAM, ORDER_STREAM, CROP_STREAM, DRAW_STREAM, UPDATE_STREAM, DROPOUT_STREAM, AUGMENT_STREAM = range(7)
MIXTURE_STREAM, PAIR_STREAM, PLAYBACK_STREAM = range(7, 10)


def generator(seed: int, stream: int, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *map(int, position))))


def seed_globals(seed: int) -> None:
    """Seed the global generators, which dropout and users' code draw from."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def crop_limit(options: TaskOptions, limits: BatchLimits, epoch: int | None) -> int:
    """The longest crop in samples, for a training `epoch` or, with None, for validation."""
    if epoch is None:
        crop = options.valid_sample_size or options.max_sample_size
    else:
        crop = schedule.at(epoch) if (schedule := options.crop_schedule).values else options.max_sample_size
    return int(min(crop or 2**62, limits.max_tokens or 2**62))


@dataclass(frozen=True)
class Position:
    """An epoch, and how many of its batches all ranks together have taken under each batch size that it has seen."""

    epoch: int = 1
    taken: tuple[tuple[BatchLimits, int], ...] = ()
    uses: int = 0  # under `task.reuse_crops`, how often the next update's crops have been trained on

    def under(self, limits: BatchLimits) -> "Position":
        """This position, with `limits` as its last entry."""
        return self if self.taken and self.taken[-1][0] == limits else replace(self, taken=(*self.taken, (limits, 0)))

    def after(self, batches: int) -> "Position":
        limits, taken = self.taken[-1]
        return replace(self, taken=(*self.taken[:-1], (limits, taken + batches)), uses=0)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "taken": [[*limits, count] for limits, count in self.taken], "uses": self.uses}

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Position":
        taken = tuple((BatchLimits(*entry[:3]), entry[3]) for entry in state.get("taken", ()))
        return cls(state["epoch"], taken, state.get("uses", 0))


class CropRequest(NamedTuple):
    """An index into a dataset that also settles the crop."""

    row: int  # of the manifest
    samples: int
    seed: int
    epoch: int
    training: bool
    updates: int = 0  # that the run has behind it when it first trains on this crop
    use: int = 0  # which of its `task.reuse_crops` uses, for a dataset that makes one batch at a time

    def generator(self, stream: int, use: int = 0) -> np.random.Generator:
        return generator(self.seed, stream, self.epoch, self.row, *([use] if use else []))


class BatchOrder(NamedTuple):
    """All that a loader worker needs to make one batch."""

    split: str
    crops: list[CropRequest]
    filler: bool = False


def shard_of(split: str, shards: int, shuffled: bool, seed: int, epoch: int) -> str:
    """The shard that an epoch trains on. Each round of `shards` epochs reads every shard once."""
    names = shard_names(split, shards)
    round_, place = divmod(epoch - 1, len(names))
    return names[generator(seed, SHARD_STREAM, round_).permutation(len(names))[place] if shuffled else place]


class Epoch:
    """The batches that are left of an epoch. As in HuBERT, a batch holds clips of like length."""

    def __init__(self, name: str, split: AnySplit, seed: int, position: Position, training: bool = True) -> None:
        self.name, self.seed, self.position, self.training = name, seed, position, training
        self._split = split
        rows = split.drawn_rows(generator(seed, MIXTURE_STREAM, position.epoch))
        for attempt, (limits, taken) in enumerate(position.taken):
            if attempt:  # the batch size changed: batch anew what was not yet seen
                rows = self._rows_left()
            self._batch(rows, limits, generator(seed, ORDER_STREAM, position.epoch, attempt))
            self._batches: np.ndarray = self._batches[taken:]

    def _batch(self, rows: np.ndarray, limits: BatchLimits, rng: np.random.Generator) -> None:
        """Sort the shuffled rows by length, longest first. Nearly all fill a crop, and those need no sorting."""
        rows = rng.permutation(rows)
        longest = crop_limit(self._split.options, limits, self.position.epoch if self.training else None)
        is_full = np.zeros(len(rows), bool)
        for part in in_chunks(len(rows)):
            is_full[part] = self._split.usable_samples(rows[part]).astype(np.int64) >= longest
        short, self._full_rows = rows[~is_full], int(np.count_nonzero(is_full))
        samples = self._split.usable_samples(short).astype(np.int64)
        order = np.argsort(-samples, kind="stable")
        rows[: self._full_rows] = rows[is_full]
        rows[self._full_rows :] = short[order]
        self._rows, self._short_samples, self._longest = rows, samples[order], longest
        edges = array("q", np.arange(0, self._full_rows + 1, limits.clips(longest), dtype=np.int64).tobytes())
        while edges[-1] < len(rows):
            edges.append(min(len(rows), edges[-1] + limits.clips(self._samples(edges[-1]))))
        self._edges = np.frombuffer(edges, np.int64)
        self._batches = rng.permutation(len(edges) - 1)  # the order in which they are taken

    def _samples(self, place: int) -> int:
        """The length of the crop at a place in `_rows`."""
        return self._longest if place < self._full_rows else int(self._short_samples[place - self._full_rows])

    def _rows_left(self) -> np.ndarray:
        parts = (self._rows[self._edges[batch] : self._edges[batch + 1]] for batch in self._batches)
        count = int((self._edges[self._batches + 1] - self._edges[self._batches]).sum())
        return np.fromiter(itertools.chain.from_iterable(part.tolist() for part in parts), self._rows.dtype, count)

    def __len__(self) -> int:
        return len(self._batches)

    def steps(self, world_size: int) -> int:
        return -(-len(self) // world_size)

    def order(self, step: int, rank: int, world_size: int, updates: int = 0) -> BatchOrder:
        index = step * world_size + rank
        filler = index >= len(self)
        batch = self._batches[0 if filler else index]
        first, end = self._edges[batch : batch + 2].tolist()
        end = first + 1 if filler else end
        rows, rest = self._rows[first:end].tolist(), (self.seed, self.position.epoch, self.training, updates)
        lengths = [self._samples(place) for place in range(first, end)]
        lengths = lengths if self._split.options.pad_audio else lengths[-1:] * len(rows)
        return BatchOrder(self.name, [CropRequest(row, samples, *rest) for row, samples in zip(rows, lengths)], filler)

"""Merging the micro-batches of an update into fewer forward and backward passes."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mert_plugin.config.run import RunConfig
from mert_plugin.core.errors import UserError
from mert_plugin.data.batches import Batch, Clips, Dropped, FrameSelection, Mask, RawAudio, UpdateChoices
from mert_plugin.dsp.augmentation import Corruption
from mert_plugin.training.distributed import World
from mert_plugin.training.health import is_out_of_memory

logger = logging.getLogger(__name__)


# Packs the micro-batches of an update into passes. Every clip keeps its draws and its weight in the loss.


class PassPlan(NamedTuple):
    """The clips of one forward and backward pass. It takes no memory until it is packed."""

    parts: list[tuple[Batch, slice]]  # the clips that it takes from each micro-batch
    clips: int  # with padding
    samples: int

    def rendered(self, upload: Callable[[RawAudio], RawAudio]) -> "PassPlan":
        return self._replace(parts=[(batch.rendered(upload), rows) for batch, rows in self.parts])

    @property
    def unused_layers(self) -> tuple[int, ...]:
        """The layers that LayerDrop skips for all of its clips."""
        return dropped_by_all(batch.choices for batch, _ in self.parts)

    def dropped_layers(self, layers: int, captured: bool, calls_all: bool) -> Dropped:
        """Each micro-batch's LayerDrop, for the whole pass. With `calls_all`, every layer is called, as FSDP needs."""
        skips, end = np.zeros((layers, self.clips), bool), 0
        for batch, rows in self.parts:
            first, end = end, end + rows.stop - rows.start
            skips[list(batch.choices.dropped_layers), first:end] = True
        if captured:
            return torch.from_numpy(skips)[..., None, None]
        if not calls_all and (skips == skips[:, :1]).all():
            return self.unused_layers
        return {index: torch.from_numpy(np.flatnonzero(~row)) for index, row in enumerate(skips) if row.any()}


def dropped_by_all(choices: Iterable[UpdateChoices]) -> tuple[int, ...]:
    return tuple(sorted(set.intersection(*({*each.dropped_layers} for each in choices))))


def _halved(size: int, least: int) -> int:
    """The smallest of `size`, its halves and its doubles that holds `least`."""
    while size < least:
        size *= 2
    while size > 1 and -(-size // 2) >= least:
        size = -(-size // 2)
    return size


@dataclass(frozen=True)
class Packer:
    corruption: Corruption
    crop_samples: int  # of a full micro-batch
    batch_clips: int  # likewise
    static: bool  # pad every pass to one of a few shapes, as capture needs
    pinned: bool = False  # pack what is on the host into page-locked memory, which torch's allocator reuses

    def plan(self, batches: Sequence[Batch], merged: int) -> list[PassPlan]:
        """Passes that each hold at most as much audio as `merged` full micro-batches."""
        if not self.static and (merged == 1 or len(batches) == 1):
            return [self.whole(batch) for batch in batches]
        return list(self._chunks(sorted(batches, key=lambda batch: -batch.source.shape[1]), merged))

    @staticmethod
    def whole(batch: Batch) -> PassPlan:
        return PassPlan([(batch, slice(0, len(batch.source)))], *batch.source.shape)

    def _chunks(self, batches: list[Batch], merged: int) -> Iterator[PassPlan]:
        first = 0  # the next clip of batches[0]
        while batches:
            samples = batches[0].source.shape[1]
            samples = _halved(self.crop_samples, samples) if self.static else samples
            most = max(1, merged * self.batch_clips * self.crop_samples // samples)
            parts, clips = [], 0
            while batches and clips < most:
                end = min(len(batches[0].source), first + most - clips)
                parts.append((batches[0], slice(first, end)))
                clips, first = clips + end - first, end
                if end == len(batches[0].source):
                    batches, first = batches[1:], 0
            yield PassPlan(parts, _halved(most, clips) if self.static else clips, samples)

    def is_full(self, plan: PassPlan, merged: int) -> bool:
        return (plan.clips, plan.samples) == (merged * self.batch_clips, self.crop_samples)

    def pack(self, plan: PassPlan) -> Batch:
        """The audio of `plan` is rendered, and is joined where it lies. Its masks and labels are on the host."""
        (first, rows), *others = plan.parts
        if first.filler or (not self.static and not others and rows == slice(0, len(first.source))):
            return first
        real = sum(rows.stop - rows.start for _, rows in plan.parts)
        # Padding repeats the real clips in turn, which leaves batch statistics nearly as they are.
        each = ((batch, slice(row, row + 1)) for batch, rows in plan.parts for row in range(rows.start, rows.stop))
        parts = [*plan.parts, *itertools.islice(itertools.cycle(each), plan.clips - real)]
        lengths = np.concatenate([batch.clip_samples[rows] for batch, rows in parts])
        clips = Clips(*(torch.cat([batch.clips[n][rows] for batch, rows in parts]) for n in range(len(first.clips))))
        clips.weights[real:] = 0

        heard = source = self._joined([batch.source[rows] for batch, rows in parts], plan.samples)
        if any(batch.heard is not batch.source for batch, _ in parts) or self.corruption.mixture_prob > 0:
            heard = self._joined([batch.heard[rows] for batch, rows in parts], plan.samples)
        is_padded = bool(lengths.min() < plan.samples)
        mask = labels = None
        if first.mask is not None:
            mask = self._mask(parts, plan, real, is_padded)
            is_padded = mask.frames is not None
            if sets := [batch.labels[:, rows].transpose(0, 1) for batch, rows in parts if batch.labels is not None]:
                count = int(mask.is_masked.shape[1] * self.corruption.labels_per_frame) + 1
                labels = self._joined([part[..., :count] for part in sets], count).transpose(0, 1)
        return Batch(
            source,
            heard,
            clips,
            labels,
            mask,
            torch.from_numpy(lengths) if is_padded else None,
            {name: self._extras([batch.extras[name][rows] for batch, rows in parts]) for name in first.extras},
            names=tuple(name for batch, rows in plan.parts for name in batch.names[rows]),
        )

    def _mask(self, parts: list[tuple[Batch, slice]], plan: PassPlan, real_clips: int, is_padded: bool) -> Mask:
        """The masks of `parts` as one. `is_padded` says whether their audio is."""
        masks = [(batch.mask, rows) for batch, rows in parts if batch.mask is not None]
        frames = np.concatenate([(mask.masked.counts + mask.unmasked.counts)[rows] for mask, rows in masks]).astype(int)
        size = self.corruption.framing.frames(plan.samples) if self.static else int(frames.max())
        if self.static and parts[0][0].labels is not None:  # as in a micro-batch of that length
            labels = plan.samples * self.corruption.labels_per_frame / self.corruption.framing.hop_samples
            size = max(int(frames.max()), self.corruption.frames(plan.samples, int(labels)))
        is_masked = self._joined([mask.is_masked[rows, :size] for mask, rows in masks], size)
        counted = (np.arange(size) < frames[:, None]) & (np.arange(plan.clips) < real_clips)[:, None]
        static_clips = plan.clips if self.static else 0
        return Mask(
            is_masked,
            FrameSelection.of(is_masked.numpy() & counted, static_clips * self.corruption.most_masked(size)),
            FrameSelection.of(~is_masked.numpy() & counted, static_clips * size),
            torch.from_numpy(frames) if is_padded or frames.min() < size else None,
        )

    def _extras(self, parts: list[Tensor]) -> Tensor:
        """Labels that lie in time are as long as their crops, so their last dimension may need padding."""
        return torch.cat(parts) if parts[0].ndim == 1 else self._joined(parts, max(part.shape[-1] for part in parts))

    def _joined(self, parts: list[Tensor], size: int) -> Tensor:
        """Concatenate `parts`, each padded with zeros to `size` in its last dimension."""
        shape = (sum(map(len, parts)), *parts[0].shape[1:-1], size)
        joined = parts[0].new_empty(shape, pin_memory=self.pinned and parts[0].is_cpu)
        if all(part.shape[-1] == size for part in parts):
            return torch.cat(parts, out=joined)
        for part, rows in zip(parts, joined.zero_().split([len(part) for part in parts])):
            rows[..., : part.shape[-1]] = part
        return joined


# Choose how many micro-batches are merged into one forward and backward pass.

# On a CPU, merging helps only while Python overhead dominates, and hurts once a pass outgrows the caches.
CPU_FLOPS, CPU_SAMPLES = 2e10, 4_000_000
GPU_MEMORY_SHARE = 0.85


def balanced(most: int, micro_batches: int) -> int:
    """Return the fewest micro-batches per pass that need no more passes than `most` per pass would."""
    return -(-micro_batches // -(-micro_batches // max(1, most)))


def fitting(peak_bytes: Callable[[int], float], idle_bytes: float, free_bytes: float, most: int) -> int:
    """Return how many micro-batches fit in one pass, up to `most`.

    The peak memory of one and of two gives an estimate, which is then tried. No pass is tried unless it is expected to
    fit. `idle_bytes` is the memory in use between passes.
    """
    if 2 * (one := peak_bytes(1)) - idle_bytes > free_bytes or (two := peak_bytes(2)) > free_bytes:
        return 1
    count = balanced(min(most, 1 + int((free_bytes - one) // max(1, two - one))), most)
    while count > 2 and peak_bytes(count) > free_bytes:
        count = balanced(3 * count // 4, most)
    return count


class Merging:
    """The number of micro-batches per pass. It is kept until its options change, so that a resume is exact."""

    def __init__(self, run: RunConfig, world: World, compares_clips: bool = False) -> None:
        """If the model `compares_clips`, as batch norm and a contrastive loss do, a pass is always one micro-batch."""
        self._world, self._most = world, 1 if compares_clips else max(run.optimization.update_freq)
        asked = run.optimization.merge_batches
        self._basis = [asked, self._most, *run.dataset.limits, run.task.max_sample_size, run.task.capture]
        self.count: int | None = 1 if self._most == 1 else None if asked == "auto" else min(asked, self._most)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the stored count, if the options that it was chosen under are unchanged."""
        now = {"basis": self._basis, "asked": self._basis[0], "device": self._world.device.type}
        if all(now[key] == value for key, value in state.items() if key != "count"):
            self.count = state["count"]

    def choose(
        self, flops: float, samples: int, trial_pass: Callable[[int], None], reserved_bytes: int, communicates: bool
    ) -> None:
        """Choose the count: from the micro-batch size on a CPU, and on a GPU by trial passes, run by `trial_pass`.

        A pass that `communicates` needs all ranks, so each decision uses the figures of the worst rank.
        """
        world, device = self._world, self._world.device

        def peak_bytes(count: int) -> float:
            torch.cuda.reset_peak_memory_stats(device)
            try:
                trial_pass(count)
                peak: float = torch.cuda.max_memory_allocated(device)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if communicates and world.size > 1:  # the others are waiting inside the pass
                    fix = f"Set optimization.merge_batches={count // 2}" if count > 1 else "Lower dataset.max_tokens"
                    raise UserError(f"Out of memory in a trial pass of {count} micro-batches. {fix}.") from None
                peak = math.inf
            return max(world.gather(peak))

        if device.type == "cuda":
            usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            free = min(world.gather(GPU_MEMORY_SHARE * usable - reserved_bytes))
            most = fitting(peak_bytes, max(world.gather(torch.cuda.memory_allocated(device))), free, self._most)
        else:
            most = min(world.gather(int(min(CPU_FLOPS / flops, CPU_SAMPLES / samples))))
        self.count = balanced(min(self._most, most), self._most)
        logger.info("Each pass merges %d of an update's %d micro-batches.", self.count, self._most)

    def lower(self) -> bool:
        """Lower the count after running out of memory. Return False if it is already 1."""
        if not self.count or self.count == 1:
            return False
        self.count = balanced(3 * self.count // 4, self._most)
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the lowest count among the ranks, which all then use. All ranks must call this together."""
        if self.count is None:
            return {}
        self.count = min(self._world.gather(self.count))
        return {"basis": self._basis, "count": self.count}

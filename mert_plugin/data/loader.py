"""Worker processes that make batches ahead of the step."""

import signal
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from mert_plugin.data.batches import Batch, BatchMaker
from mert_plugin.data.schedule import BatchOrder
from mert_plugin.dsp.draws import Draws
from mert_plugin.errors import UserError
from mert_plugin.processes import STOP_SIGNALS, die_with_parent


def _start_worker(worker: int) -> None:
    """A scheduler signals every process of a job. The workers must outlive that, until the run has saved."""
    die_with_parent()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _unchanged(batch: Any) -> Any:
    return batch


class Loader(Iterator[Batch]):
    """The batches for `orders`, on `device`. Close it when done."""

    def __init__(
        self, maker: BatchMaker, orders: Iterable[BatchOrder], workers: int, device: torch.device, ahead: int = 0
    ) -> None:
        self._device = device
        loader = torch.utils.data.DataLoader(
            maker,
            sampler=orders,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=_start_worker,
            prefetch_factor=max(2, -(-ahead // workers)) if workers else None,
            multiprocessing_context="fork" if workers else None,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or starting it would draw from the global one
        )
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # inherited, so no signal beats _start_worker
        try:
            self._batches = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def __next__(self) -> Batch:
        batch = next(self._batches)
        if "error" in batch:
            raise UserError(batch["error"])
        return to_device(batch, self._device)

    def close(self) -> None:
        workers = getattr(self._batches, "_workers", ())
        if workers:
            self._batches._shutdown_workers()  # type: ignore[attr-defined]
        for worker in workers:  # one that is stuck in a read ignores the TERM that torch ends with
            worker.kill()


def to_device(batch: Batch, device: torch.device) -> Batch:
    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    labels = None if batch["labels"] is None else move(batch["labels"])
    return {**batch, "source": move(batch["source"]), "labels": labels, "draws": Draws(*map(move, batch["draws"]))}

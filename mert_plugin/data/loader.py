"""Worker processes that make batches ahead of the step. One that dies is replaced, and its batches are made again.

torch's `DataLoader` cannot do that: it raises from a signal handler, anywhere in the step. It also needs /dev/shm,
which is small in containers. Here batches travel through anonymous shared memory.
"""

import io
import itertools
import logging
import mmap
import multiprocessing
import pickle
import signal
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import torch

from mert_plugin.data.batches import Batch
from mert_plugin.data.schedule import BatchOrder
from mert_plugin.errors import UserError
from mert_plugin.processes import STOP_SIGNALS, die_with_parent

logger = logging.getLogger(__name__)

MOST_DEATHS = 3  # over one batch
_SLOT_BYTES = 128 << 20  # only the pages that are used take memory; what does not fit goes through the pipe
Make = Callable[[BatchOrder], Batch]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Unlike a tensor, an array hands its content over without a copy."""
        if isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16:
            return torch.from_numpy, (value.contiguous().numpy(),)
        return NotImplemented


def _written(batch: Batch, slot: mmap.mmap) -> tuple[bytes, list[int]]:
    """The batch without its tensors' content, and the size of each content that is now in `slot`."""
    sizes: list[int] = []

    def goes_inline(buffer: pickle.PickleBuffer) -> bool:
        if (content := buffer.raw()).nbytes > len(slot) - slot.tell():
            return True
        sizes.append(slot.write(content))
        return False

    slot.seek(0)
    _Pickler(outline := io.BytesIO(), protocol=5, buffer_callback=goes_inline).dump(batch)
    return outline.getvalue(), sizes


def _work(make: Make, pipe: Connection, slots: list[mmap.mmap]) -> None:
    die_with_parent()
    for number in STOP_SIGNALS:  # a scheduler signals every process of a job, and the run has yet to save
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)
    while True:
        order, slot = pipe.recv()
        try:
            pipe.send(_written(make(order), slots[slot]))
        except UserError as error:
            pipe.send(error)
        except Exception:
            pipe.send(RuntimeError(f"A loader worker failed:\n{traceback.format_exc()}"))


class _Worker:
    def __init__(self, make: Make, depth: int) -> None:
        self._make, self._slots = make, [mmap.mmap(-1, _SLOT_BYTES) for _ in range(depth)]
        self._turns = itertools.cycle(range(depth))
        self._asked: deque[tuple[BatchOrder, int]] = deque()
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(self._make, theirs, self._slots), daemon=True)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # inherited, so no signal beats `_work`
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        theirs.close()
        for request in self._asked:
            self._send(request)

    def _send(self, request: tuple[BatchOrder, int]) -> None:
        with suppress(OSError):  # `take` finds it dead
            self._pipe.send(request)

    def ask(self, order: BatchOrder) -> None:
        self._asked.append((order, next(self._turns)))
        self._send(self._asked[-1])

    def take(self) -> Batch:
        answer = self._answer()
        if isinstance(answer, Exception):
            raise answer
        (outline, sizes), (_, slot) = answer, self._asked.popleft()
        starts = itertools.accumulate(sizes, initial=0)
        contents = [np.frombuffer(self._slots[slot], np.uint8, size, at).copy() for size, at in zip(sizes, starts)]
        return pickle.loads(outline, buffers=contents)

    def _answer(self) -> Any:
        for deaths in itertools.count(1):
            with suppress(EOFError, OSError):
                if self._pipe in wait([self._pipe, self._process.sentinel]):
                    return self._pipe.recv()
            self.close()
            code = self._process.exitcode or 0
            how = f"by signal {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
            if deaths == MOST_DEATHS:
                raise UserError(
                    f"A loader worker died {deaths} times over one batch of {self._asked[0][0].split}, {how}. SIGKILL "
                    "often means a lack of memory: lower dataset.num_workers. Otherwise run `mert check DATA`."
                )
            logger.warning("A loader worker died, %s. Another takes its place, and no batch is lost.", how)
            self._start()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


class Loader(Iterator[Batch]):
    """The batches for `orders`, about `ahead` of which are under way. Close it when done."""

    def __init__(self, make: Make, orders: Iterable[BatchOrder], workers: int, ahead: int = 0) -> None:
        self._make, self._orders = make, iter(orders)
        self._depth = max(2, -(-ahead // max(1, workers)))
        self._workers = [_Worker(make, self._depth) for _ in range(workers)]
        self._queue: deque[_Worker] = deque()
        self._idle = deque(self._workers * self._depth)

    def __next__(self) -> Batch:
        if not self._workers:
            return self._make(next(self._orders))
        while self._idle and (order := next(self._orders, None)) is not None:
            self._queue.append(self._idle.popleft())
            self._queue[-1].ask(order)
        if not self._queue:
            raise StopIteration
        self._idle.append(worker := self._queue.popleft())
        return worker.take()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

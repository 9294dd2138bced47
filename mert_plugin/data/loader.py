"""Worker processes that make batches ahead of the step. One that dies is replaced, and its batches are made again.

torch's `DataLoader` cannot do that: it raises from a signal handler, anywhere in the step.
"""

import io
import itertools
import logging
import math
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from mert_plugin.core.errors import UserError
from mert_plugin.core.parallel import READ_AHEAD
from mert_plugin.core.processes import STOP_SIGNALS, die_with_parent
from mert_plugin.data.batches import Allocate, Batch
from mert_plugin.data.schedule import BatchOrder

logger = logging.getLogger(__name__)

_ALIGNMENT = 64
_PINNED_SPARE = 1.25  # so that a slightly larger batch need not be pinned anew
MOST_DEATHS = 3  # over one batch
_SPARE_BYTES = 32 << 20  # in each slot, for masks and labels
Make = Callable[[BatchOrder, Allocate], list[Batch]]
Announce = Callable[[BatchOrder], None]  # starts the slow reads of an order that will be made later
_ANNOUNCED_CROPS = 64  # how far each worker reads ahead of the batch that it is making
_ANNOUNCED_ORDERS = 32  # the same, for small batches


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Unlike a tensor, an array hands its content over without a copy."""
        if isinstance(value, torch.Tensor) and value.is_cpu and value.dtype != torch.bfloat16:
            return torch.from_numpy, (value.contiguous().numpy(),)
        return NotImplemented


class Parcel(NamedTuple):
    """What goes through the pipe: batches without the content of their tensors, and where that lies in the slot."""

    outline: bytes
    places: list[tuple[int, int, bool]]  # offset, bytes, and whether it is audio, which the trainer uses in place


class Slot:
    """The memory in which a batch travels: a worker decodes audio straight into it, and a GPU copies it straight out.

    It is anonymous shared memory, since /dev/shm is small in containers.
    """

    def __init__(self, size: int) -> None:
        """Only the pages that are used take memory. What does not fit goes through the pipe."""
        self._memory = mmap.mmap(-1, size)
        self._bytes = np.frombuffer(self._memory, np.uint8)
        self._address, self._end, self._pinned_bytes = self._bytes.ctypes.data, 0, 0

    # In a worker.

    def _take(self, size: int) -> np.ndarray | None:
        if (start := -(-self._end // _ALIGNMENT) * _ALIGNMENT) + size > len(self._bytes):
            return None
        self._end = start + size
        return self._bytes[start : self._end]

    def clear(self) -> None:
        self._end = 0

    def allocate(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        room = self._take(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.empty(shape, dtype) if room is None else room.view(dtype).reshape(shape)

    def pack(self, batches: list[Batch]) -> Parcel:
        places = []

        def goes_inline(buffer: pickle.PickleBuffer) -> bool:
            content = np.frombuffer(buffer.raw(), np.uint8)
            is_audio = 0 <= content.ctypes.data - self._address < len(self._bytes)
            if (room := content if is_audio else self._take(len(content))) is None:
                return True
            if not is_audio:
                room[:] = content
            places.append((room.ctypes.data - self._address, len(room), is_audio))
            return False

        _Pickler(outline := io.BytesIO(), protocol=5, buffer_callback=goes_inline).dump(batches)
        return Parcel(outline.getvalue(), places)

    # In the trainer.

    def unpack(self, parcel: Parcel) -> list[Batch]:
        """The batches of `parcel`. Their raw audio is valid until the slot is filled again; all else is a copy."""
        views = ((self._bytes[start : start + size], is_audio) for start, size, is_audio in parcel.places)
        return pickle.loads(parcel.outline, buffers=[view if is_audio else view.copy() for view, is_audio in views])

    def pin(self, parcel: Parcel) -> bool:
        """Page-lock the audio of `parcel`, so that a GPU can fetch it by itself. False if the driver refuses."""
        needed = max((start + size for start, size, is_audio in parcel.places if is_audio), default=0)
        if needed <= self._pinned_bytes:
            return True
        self.unpin()
        size = min(len(self._bytes), math.ceil(_PINNED_SPARE * needed / mmap.PAGESIZE) * mmap.PAGESIZE)
        if status := int(torch.cuda.cudart().cudaHostRegister(self._address, size, 0)):
            with suppress(RuntimeError):  # CUDA keeps the error for the next kernel to report
                torch.ones(1, device="cuda")
            logger.warning("The loader's memory cannot be pinned (CUDA error %d), so each batch is copied.", status)
            return False
        self._pinned_bytes = size
        if hasattr(mmap, "MADV_DOFORK"):  # a driver may hide pinned pages from the worker that replaces a dead one
            self._memory.madvise(mmap.MADV_DOFORK)
        return True

    def unpin(self) -> None:
        if self._pinned_bytes:
            torch.cuda.cudart().cudaHostUnregister(self._address)
            self._pinned_bytes = 0


def _announce(announce: Announce | None, order: BatchOrder) -> None:
    with suppress(Exception):  # it is raised again, and reported, when the batch is made
        if announce:
            announce(order)


def _relay(take: Callable[[], Any], give: Callable[[Any], None]) -> None:
    """Pass messages on in a thread. The process ends if that fails, and the trainer then replaces it."""

    def relay() -> None:
        try:
            while True:
                give(take())
        finally:
            os._exit(1)

    threading.Thread(target=relay, daemon=True).start()


def _work(make: Make, announce: Announce | None, pipe: Connection, slots: list[Slot]) -> None:
    die_with_parent()
    for stop in STOP_SIGNALS:  # a scheduler signals every process of a job, and the run has yet to save
        signal.signal(stop, signal.SIG_IGN)
    torch.set_num_threads(1)
    # A large update has more orders and answers under way than a pipe holds, so neither side may wait for the other.
    orders: SimpleQueue[tuple[BatchOrder, int | None]] = SimpleQueue()
    answers: SimpleQueue[Parcel | Exception] = SimpleQueue()
    _relay(pipe.recv, orders.put)
    _relay(answers.get, pipe.send)
    while True:
        order, number = orders.get()
        if number is None:
            _announce(announce, order)
            continue
        (slot := slots[number]).clear()
        try:
            answers.put(slot.pack(make(order, slot.allocate)))
        except UserError as error:
            answers.put(error)
        except Exception:
            answers.put(RuntimeError(f"A loader worker failed:\n{traceback.format_exc()}"))


class _Worker:
    def __init__(self, make: Make, announce: Announce | None, slots: list[Slot]) -> None:
        self._make, self._announce, self._slots = make, announce, slots
        self._asked: deque[tuple[BatchOrder, int]] = deque()
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_work, args=(self._make, self._announce, theirs, self._slots), daemon=True
        )
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # inherited, so no signal beats `_work`
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        theirs.close()
        for request in self._asked:
            self._send(request)

    def _send(self, request: tuple[BatchOrder, int | None]) -> None:
        with suppress(OSError):  # `take` finds it dead
            self._pipe.send(request)

    def announce(self, order: BatchOrder) -> None:
        self._send((order, None))

    def ask(self, order: BatchOrder, slot: int) -> None:
        self._asked.append((order, slot))
        self._send(self._asked[-1])

    def take(self) -> tuple[Parcel, int]:
        """The answer to its oldest order, and the slot that holds the rest."""
        answer = self._answer()
        if isinstance(answer, Exception):
            raise answer
        return answer, self._asked.popleft()[1]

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


class Loader(Iterator[list[Batch]]):
    """Yields the batches of each order, one for each use. Raw audio is valid until `release`. Close it when done."""

    def __init__(
        self,
        make: Make,
        orders: Iterable[BatchOrder],
        workers: int,
        batch_samples: int,
        held: int = 1,
        ahead: int = 0,
        pins: bool = False,
        announce: Announce | None = None,
    ) -> None:
        """The caller takes up to `held` orders between two releases, while at least `ahead` more are under way.
        `batch_samples` is the most audio in the batches of one order. `pins` readies the memory for a GPU.
        `announce` is told of each order well before it is made, in the process that will make it.
        """
        self._make, self._orders, self._pins = make, iter(orders), pins
        count = held + max(held, ahead, workers + workers // 2 + 1) if workers else 0
        self._slots = [Slot(12 * batch_samples + _SPARE_BYTES) for _ in range(count)]
        self._workers = [_Worker(make, announce, self._slots) for _ in range(workers)]
        self._turns = itertools.cycle(self._workers)
        self._queue: deque[_Worker] = deque()
        self._free: deque[int] = deque(range(count))
        self._held: list[int] = []
        self._announce = announce
        if announce:
            self._orders = self._announced(self._orders)

    def _announced(self, orders: Iterator[BatchOrder]) -> Iterator[BatchOrder]:
        """Yield the same orders, and announce each one while earlier ones are still being made."""
        waiting: deque[BatchOrder] = deque()
        crops, workers = 0, max(1, len(self._workers))
        for number, order in enumerate(orders):
            if self._workers:
                self._workers[number % workers].announce(order)
            else:
                _announce(self._announce, order)
            waiting.append(order)
            crops += len(order.crops)
            while (
                crops - len(waiting[0].crops) >= _ANNOUNCED_CROPS * workers
                or len(waiting) > _ANNOUNCED_ORDERS * workers
            ):
                crops -= len(waiting[0].crops)
                yield waiting.popleft()
        yield from waiting

    def _ask_ahead(self) -> None:
        while self._free and (order := next(self._orders, None)) is not None:
            self._queue.append(next(self._turns))
            self._queue[-1].ask(order, self._free.popleft())

    def __next__(self) -> list[Batch]:
        if not self._workers:
            return self._make(next(self._orders), np.empty)
        self._ask_ahead()
        if not self._queue:
            raise StopIteration
        parcel, number = self._queue.popleft().take()
        self._held.append(number)
        self._pins = self._pins and self._slots[number].pin(parcel)
        return self._slots[number].unpack(parcel)

    def release(self) -> None:
        """Let the workers overwrite the audio of all batches that were taken."""
        self._free.extend(self._held)
        self._held.clear()

    def close(self) -> None:
        if self._announce and not self._workers:
            READ_AHEAD.drop()
        for worker in self._workers:
            worker.close()
        for slot in self._slots:
            slot.unpin()

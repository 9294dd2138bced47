"""Working in parallel: over the ranks of a job, the cores of a rank, and threads that read ahead."""

import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from mert_plugin.core.errors import UserError
from mert_plugin.core.processes import usable_cores

# Dividing work among the ranks of torchrun or a Slurm array, and among the cores of each.

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    threads: int = 1
    together: int = 1  # how many ranks one torchrun has started: a task, whose ranks surely run the same command
    array: str = ""  # the number of the Slurm array

    @classmethod
    def of(cls, environ: Mapping[str, str] = os.environ) -> "RankInfo":
        def number(name: str, default: int) -> int:
            try:
                return int(environ.get(name) or default)
            except ValueError:
                raise UserError(f"The variable {name}={environ[name]} must be a whole number.") from None

        first = number("SLURM_ARRAY_TASK_MIN", 0)
        task = (number("SLURM_ARRAY_TASK_ID", first) - first) // number("SLURM_ARRAY_TASK_STEP", 1)
        processes = number("WORLD_SIZE", 1)
        rank, ranks = task * processes + number("RANK", 0), number("SLURM_ARRAY_TASK_COUNT", 1) * processes
        if not 0 <= rank < ranks:
            raise UserError(f"This is rank {rank} of {ranks}. Number a Slurm array without gaps, as in --array=0-7.")
        threads = max(1, usable_cores() // number("LOCAL_WORLD_SIZE", 1))
        together = processes if "TORCHELASTIC_RUN_ID" in environ else 1
        return cls(rank, ranks, number("LOCAL_RANK", 0), threads, together, str(number("SLURM_ARRAY_JOB_ID", 0)))

    def mark(self, part: "RankInfo") -> str:
        """The name of a file by which this rank shows the others that it has taken on `part`."""
        return f"share-{self.array}-{part.rank}-by-{self.rank}"

    def with_absent(self, marks: Callable[[], Iterable[str]]) -> Iterator["RankInfo"]:
        """This share; and then each share of another task that, by the `marks`, no other rank has taken on.

        A variable does not prove that one will: each task of an array may have its own audio.
        """
        yield self
        taken: set[str] = set()
        for rank in reversed(range(self.rank % self.together, self.ranks, self.together)):  # the last start latest
            name = self.mark(part := replace(self, rank=rank)).rpartition("-")[0]
            if rank != self.rank and name not in taken:
                taken = {mark.rpartition("-")[0] for mark in marks() if not mark.endswith(f"-by-{self.rank}")}
                yield from [part] * (name not in taken)

    def turns(self) -> list[int]:
        """This rank, and then all the others."""
        return [(self.rank + turn) % self.ranks for turn in range(self.ranks)]


def in_threads(work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int = 16) -> Generator[R, None, None]:
    """Like `map`, in threads, with at most `ahead` results waiting for each thread. The codecs release the GIL."""
    pool, items = ThreadPoolExecutor(threads), iter(items)
    try:
        waiting = deque(pool.submit(work, item) for item in itertools.islice(items, ahead * threads))
        while waiting:
            result = waiting.popleft().result()
            waiting.extend(pool.submit(work, item) for item in itertools.islice(items, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


def interleaved(sources: Sequence[Iterable[T]], ahead: int) -> Generator[T, None, None]:
    """Run each source in a thread, at most `ahead` items ahead, and yield one item of each in turn.

    The order does not depend on timing, so the same command always makes the same batches.
    """
    stopped = threading.Event()

    def fill(source: Iterable[T], waiting: "queue.Queue[T | BaseException]") -> None:
        try:
            for item in source:
                waiting.put(item)
                if stopped.is_set():
                    return
            waiting.put(StopIteration())
        except BaseException as error:
            waiting.put(error)

    queues: list[queue.Queue[T | BaseException]] = [queue.Queue(max(2, ahead)) for _ in sources]
    threads = [threading.Thread(target=fill, args=pair, daemon=True) for pair in zip(sources, queues)]
    for thread in threads:
        thread.start()
    try:
        turns = deque(queues)
        while turns:
            if not isinstance(item := turns[0].get(), BaseException):
                turns.rotate(-1)
                yield item
            elif isinstance(item, StopIteration):
                turns.popleft()
            else:
                raise item
    finally:
        stopped.set()
        for waiting, thread in zip(queues, threads):
            with suppress(queue.Empty):
                while True:
                    waiting.get_nowait()
            thread.join()


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` items. The last may be shorter."""
    items = iter(items)
    while batch := list(itertools.islice(items, size)):
        yield batch


THREADS = 128  # of each process, which is the most requests that it has under way
_MOST_KEPT = 2048  # results that nobody has taken; beyond that, the oldest are dropped


class ReadAhead:
    """Starting slow reads in threads before their results are needed.

    Results are found by their key, so what a reader gets never depends on what was started. The threads are daemons,
    unlike those of `ThreadPoolExecutor`, which would hold up the exit during an outage.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._started: dict[Hashable, Future[Any]] = {}
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._threads, self._idle = 0, threading.Semaphore(0)

    def start(self, key: Hashable, read: Callable[[], Any]) -> None:
        if key in self._started:
            return
        if len(self._started) >= _MOST_KEPT:
            self._started.pop(next(iter(self._started))).cancel()
        future: Future[Any] = Future()
        self._started[key] = future
        self._work.put((future, read))
        if not self._idle.acquire(blocking=False) and self._threads < THREADS:
            self._threads += 1
            threading.Thread(target=self._serve, daemon=True).start()

    def take(self, key: Hashable, read: Callable[[], Any]) -> Any:
        """The result of the read that was started for `key`; or, if none was, of `read`."""
        future = self._started.pop(key, None)
        return read() if future is None else future.result()

    def drop(self) -> None:
        """Forget all reads that were started and not taken."""
        while self._started:
            self._started.popitem()[1].cancel()

    def _serve(self) -> None:
        while True:
            future, read = self._work.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(read())
                except Exception as error:
                    future.set_exception(error)
            del future, read
            self._idle.release()


READ_AHEAD = ReadAhead()

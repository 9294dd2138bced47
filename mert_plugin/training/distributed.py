"""This process's rank and device, and the collectives that ranks use for everything except gradients."""

import io
import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from mert_plugin.config.sections import DistributedOptions
from mert_plugin.core.errors import UserError, listed

# Choose the network interface over which the nodes communicate.
# By default gloo uses the address of the machine's host name, which Debian and many images set to 127.0.1.1.


def _address_towards(host: str) -> str:
    """Return this machine's address on the route to `host`. Connecting a datagram socket sends nothing."""
    problem: OSError | None = None
    try:
        routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except OSError as error:
        routes, problem = [], error
    for family, kind, _, _, address in sorted(routes, key=lambda route: route[0] != socket.AF_INET):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0]).partition("%")[0]
        except OSError as error:
            problem = error
    raise UserError(f"There is no route to {host} ({problem}). Give --master-addr an address that all nodes reach.")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_to_others(store: dist.Store, master: str, rank: int, size: int) -> str | None:
    """Return the interface that reaches the master. All ranks must call this together.

    On the master's own machine that may be loopback; the interface that reaches another node is then used, if any.
    """
    store.set(f"address/{rank}", address := _address_towards(master))
    if _is_loopback(address):
        others = (store.get(f"address/{other}").decode() for other in reversed(range(size)))
        if remote := next((other for other in others if not _is_loopback(other)), None):
            address = _address_towards(remote)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(o.address.partition("%")[0] == address for o in own)), None)


T = TypeVar("T")

_SOLO_TIMEOUT = timedelta(hours=2)  # for work that ranks do alone, such as indexing a corpus or fitting a teacher
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
# Of several collectives under way, the first to time out closes the connection, and the others report that instead.
_GLOO_TIMEOUT = re.compile(r"Timed out waiting (\d+)ms|Application timeout caused pair closure")
_CHUNK_BYTES = 256 << 20


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")
    hosts: Any = None  # a gloo process group, which does not touch the GPUs
    patient_hosts: Any = None  # the same with a long timeout, for `together` alone

    def max(self, numbers: Sequence[int]) -> list[int]:
        """Return the elementwise maximum over all ranks. It runs on the CPUs, so it does not wait for any GPU."""
        if self.size == 1:
            return list(numbers)
        array = np.array(numbers, np.int64)
        dist.all_reduce(torch.from_numpy(array), dist.ReduceOp.MAX, group=self.hosts)
        return list(array.tolist())

    def agree(self, facts: Mapping[str, Any], fix: str) -> None:
        """Raise on all ranks if they differ on any of `facts`. `fix` tells the user what to do."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, start=1):
            if differing := [key for key in {**first, **theirs} if first.get(key) != theirs.get(key)]:
                raise UserError(f"Ranks 0 and {rank} disagree on {listed(differing, 4)}. {fix}")

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Return every rank's `value`, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=group or self.hosts)
        return values

    def together(self, work: Callable[[], T]) -> T:
        """Run slow `work` on every rank, and return this rank's result. A `UserError` on one rank is raised on all.

        Only the wait for the work itself is long. A rank that hangs before it is noticed within the usual time.
        """
        self.max([0])
        result, message = None, None
        try:
            result = work()
        except UserError as error:
            message = str(error)
        for first in filter(None, self.gather(message, self.patient_hosts)):
            raise UserError(first)
        return cast(T, result)

    def on_first(self, work: Callable[[], T]) -> T:
        """Run slow `work` on rank 0, and return its result on every rank."""
        return cast(T, self.gather(self.together(lambda: None if self.rank else work()))[0])

    def file_of_first(self, path: Path, size: int) -> io.BytesIO:
        """Broadcast the content of a file that only rank 0 may be able to read."""
        content = io.BytesIO()
        with open(path if self.rank == 0 else os.devnull, "rb") as file:
            for start in range(0, size, _CHUNK_BYTES):
                chunk = torch.empty(min(_CHUNK_BYTES, size - start), dtype=torch.uint8)
                file.readinto(chunk.numpy())  # type: ignore[arg-type]
                dist.broadcast(chunk, 0, group=self.hosts)
                content.write(chunk.numpy())  # type: ignore[arg-type]
        content.seek(0)
        return content


def _rendezvous(rank: int, size: int) -> dist.Store:
    """Create the process groups' store and choose gloo's interface, unless the user has set GLOO_SOCKET_IFNAME."""
    store, *_ = next(dist.rendezvous("env://", rank, size, timeout=_RENDEZVOUS_TIMEOUT))
    store.set_timeout(_RENDEZVOUS_TIMEOUT)
    if interface := interface_to_others(dist.PrefixStore("network", store), os.environ["MASTER_ADDR"], rank, size):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return dist.PrefixStore("groups", store)


@contextmanager
def join_world(use_cuda: bool, options: DistributedOptions, needs_group: bool) -> Iterator[World]:
    """Join the process group given by torchrun's variables. With `needs_group`, even a single process forms one."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if use_cuda else torch.device("cpu")
    if use_cuda:
        if device.index >= torch.cuda.device_count():
            raise UserError(f"Only {torch.cuda.device_count()} GPUs are visible. Start no more processes than that.")
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=options.timeout_seconds)
    if size > 1 or needs_group:
        backend = options.distributed_backend if use_cuda else "gloo"
        dist.init_process_group(
            backend,
            store=_rendezvous(rank, size) if size > 1 else dist.HashStore(),
            rank=rank,
            world_size=size,
            timeout=timeout,
            device_id=device if backend == "nccl" else None,
        )
    hosts = [dist.new_group(backend="gloo", timeout=each) for each in (timeout, _SOLO_TIMEOUT) if size > 1]
    try:
        yield World(rank, size, device, *hosts)
    except RuntimeError as error:
        if not (waited := _GLOO_TIMEOUT.search(str(error))):
            raise
        seconds = int(waited[1]) / 1e3 if waited[1] else options.timeout_seconds
        raise TimeoutError(
            f"Rank {rank} waited {seconds:g} s for another rank, which seems to hang. The same command "
            "resumes the run. If that rank was only slow, raise distributed_training.heartbeat_timeout."
        ) from None
    if dist.is_initialized():  # not after a failure, when the others may never answer
        dist.barrier()
        dist.destroy_process_group()

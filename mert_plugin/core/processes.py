"""The running process: its settings, the signals that stop it, and how it reports its end."""

import ctypes
import json
import os
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from mert_plugin.core.errors import EXIT_FAILED, EXIT_MISTAKE, EXIT_STOPPED, UserError
from mert_plugin.core.files import whole_file

# Query and configure the running process.

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def usable_cores() -> int:
    """Count the usable cores. A container sees all of its machine's cores, but is limited by its CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # the quota is "max" where there is none
        quota, period = map(int, CPU_QUOTA.read_text().split())
        return max(1, min(cores, quota // period))
    return cores


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks. By default it returns each to the kernel, and every CPU step faults them in."""
    libc = ctypes.CDLL(None)
    if sys.platform == "linux" and hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def cpu_has_bf16() -> bool:
    return cpu_has("bf16")  # avx512_bf16, amx_bf16, or Arm's bf16


def cpu_has(flag: str) -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and flag in info.read_text()


# How a worker learns that it should stop, and how it tells its launcher how it ended.
# torchrun turns every failure into status 1 and a traceback of its own, so the two use a private folder instead.

STATUS_DIR_VARIABLE = "MERT_STATUS_DIR"
STOP_FILE = "stop"
PARENT_FILE = "torchrun.pid"

RUNNING, FINISHED, STOPPED, FAILED = "running", "finished", "stopped", "failed"
_PEER_ERROR = re.compile(r"Connection (closed|reset)|Broken pipe|gloo/transport|NCCL communicator was aborted")
_signals: list[int] = []


class Stopped(BaseException):
    """The run has saved and stopped on request."""


@dataclass(frozen=True)
class Report:
    rank: int
    pid: int
    outcome: str
    message: str = ""
    mistake: bool = False  # a UserError, so the message is shown without a traceback
    consequence: bool = False  # caused by another worker's death
    time: float = 0.0


def status_dir() -> Path | None:
    folder = os.environ.get(STATUS_DIR_VARIABLE)
    return Path(folder) if folder else None


def catch_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: _signals.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # a parent blocks them until now


def stop_requested() -> bool:
    folder = status_dir()
    return bool(_signals) or (folder is not None and (folder / STOP_FILE).exists())


def report(outcome: str, message: str = "", mistake: bool = False) -> None:
    """Report this worker's outcome to the launcher, or print the message if there is no launcher."""
    if (folder := status_dir()) is None:
        if message:
            print(f"error: {message}" if mistake else message, file=sys.stderr)
        return
    rank, consequence = int(os.environ.get("RANK", 0)), bool(_PEER_ERROR.search(message))
    record = Report(rank, os.getpid(), outcome, message, mistake, consequence, time.time())
    with whole_file(folder / f"{rank}.json", sync=False) as file:
        file.write(json.dumps(asdict(record)).encode())


def read_reports(folder: Path) -> list[Report]:
    return [Report(**json.loads(file.read_text())) for file in folder.glob("[0-9]*.json")]


@contextmanager
def reported_exit() -> Iterator[None]:
    """Turns a stop or a failure into a report and an exit status."""
    try:
        yield
    except Stopped:
        report(STOPPED)
        sys.exit(0 if status_dir() else EXIT_STOPPED)  # on any other status torchrun would kill the other workers
    except UserError as error:
        report(FAILED, str(error), mistake=True)
        sys.exit(EXIT_MISTAKE)
    except Exception:
        report(FAILED, traceback.format_exc().rstrip())
        sys.exit(EXIT_FAILED)

"""Query and configure the running process."""

import ctypes
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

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

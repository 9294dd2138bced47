"""Timing several things in turn, so that a drift of the machine touches all alike."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"


def machine() -> str:
    if ON_GPU:
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = next((line.split(": ")[1] for line in info.splitlines() if "model name" in line), platform.processor())
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def seconds(work: Callable[[], object], times: int = 1) -> float:
    synchronize = torch.cuda.synchronize if ON_GPU else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    synchronize()
    return (time.perf_counter() - start) / times


def in_turn(timers: Mapping[str, Callable[[], float]], rounds: int, warm_up: int = 1) -> dict[str, float]:
    """The median of what each timer returns, after some rounds to warm up. Prints each with its range."""
    results = [{name: timer() for name, timer in timers.items()} for _ in range(warm_up + rounds)][warm_up:]
    medians = {}
    for name in timers:
        times = [result[name] for result in results]
        medians[name] = statistics.median(times)
        print(f"  {name:<26}{medians[name]:9.4f} s  ({min(times):.4f} to {max(times):.4f})", flush=True)
    return medians

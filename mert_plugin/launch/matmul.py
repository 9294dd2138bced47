"""Measure this machine's matrix multiplication throughput."""

import time

import torch

from mert_plugin.training.trainer import DTYPES

_LEAST_GPU_RATE = 2e12  # below this, larger matrices would take minutes and gain nothing


def matmul_rate(device: torch.device, precision: str, seconds: float = 3.0) -> float:
    """Return the FLOP/s that the device sustains over `seconds` of matrix products."""
    rate = _rate(device, precision, 2048, 0.1 if device.type == "cuda" else seconds)
    if device.type != "cuda" or rate < _LEAST_GPU_RATE:
        return rate
    return _rate(device, precision, 8192, seconds)


def _rate(device: torch.device, precision: str, size: int, seconds: float) -> float:
    burst = 20 if device.type == "cuda" else 1
    matrix = torch.randn(size, size, device=device).to(DTYPES[precision])
    product, count = matrix @ matrix, 0
    float(product[0, 0])  # waits for the device
    start = time.perf_counter()
    while (taken := time.perf_counter() - start) < seconds:
        for _ in range(burst):
            torch.mm(matrix, matrix, out=product)
        float(product[0, 0])
        count += burst
    return 2 * size**3 * count / taken

"""Measures the CPUs' peak rates with NumPy. Each figure comes from the fastest run."""

import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from finitewatch.protocol.source import Ceilings

_MIN_BYTES, _MAX_BYTES = 256 << 20, 2 << 30
_LARGEST_MATRIX = 8192


def measure_cpu(seconds: float) -> Ceilings:
    """Takes about `seconds`, and uses every core that this process is allowed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    bandwidth = _bandwidth(cores or 1, seconds / 3)
    compute = {
        "fp64": _matmul_rate(np.float64, seconds / 3),
        "fp32": _matmul_rate(np.float32, seconds / 3),
    }
    return Ceilings({"dram": bandwidth}, compute, f"measured on {_model()}, {cores} cores")


def _best_seconds(work: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _matmul_rate(dtype: type[np.float32 | np.float64], seconds: float) -> float:
    """The matrices grow until one product is long enough for every thread to matter."""
    best, n = 0.0, 512
    while True:
        a = np.random.default_rng(0).random((n, n)).astype(dtype)
        b, out = a.copy(), np.empty_like(a)
        taken = _best_seconds(partial(np.matmul, a, b, out=out), seconds / 3)
        best = max(best, 2 * n**3 / taken)
        if taken > seconds / 30 or n >= _LARGEST_MATRIX:
            return best
        n *= 2


def _bandwidth(cores: int, seconds: float) -> float:
    """The faster of a read and an in-place update. A copy has hidden reads of its target."""
    size = min(max(_MIN_BYTES, 8 * _cache_bytes()), _MAX_BYTES)
    with ThreadPoolExecutor(cores) as pool:
        parts = list(pool.map(lambda _: np.ones(size // 8 // cores), range(cores)))
        moved = sum(part.nbytes for part in parts)

        def rate(passes: int, work: Callable[[NDArray[np.float64]], object]) -> float:
            return passes * moved / _best_seconds(lambda: list(pool.map(work, parts)), seconds / 2)

        return max(rate(1, np.max), rate(2, lambda part: np.negative(part, out=part)))


def _cache_bytes() -> int:
    """The total size of the last-level caches, or 0 if Linux does not report it."""
    caches = {}
    for cache in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3"):
        try:
            kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
            caches[(cache / "shared_cpu_list").read_text()] = kibibytes << 10
        except (OSError, ValueError):
            continue
    return sum(caches.values())


def _model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1].strip()[:100] if match else platform.machine()

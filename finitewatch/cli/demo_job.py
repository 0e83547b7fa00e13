"""The job of `finitewatch demo`: a small solver with a real bug.

    python -m finitewatch.cli.demo_job ENDPOINT JOB_ID SECONDS

It finds a matrix's largest eigenvector by power iteration. Half-way through it stops normalising
its vector, which then grows some 2,000 times per step until float32 overflows. Times are measured,
FLOPs and bytes follow from the shapes, and `result_abs_max` is read from each kernel's output.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finitewatch.agent.client.client import Client
from finitewatch.reports.roofline.measure_cpu import measure_cpu

_ORDER, _BLOCK, _GRID = 4096, 768, 1 << 23


class Solver:
    def __init__(self, client: Client) -> None:
        random = np.random.default_rng()
        self._client = client
        self._matrix = random.random((_ORDER, _ORDER), dtype=np.float32)
        self._vector = random.random(_ORDER, dtype=np.float32)
        self._blocks: list[NDArray[Any]] = [
            random.random((_BLOCK, _BLOCK), dtype=np.float32),
            random.random((_BLOCK, _BLOCK)),
        ]
        self._field = random.random(_GRID)
        self._other = random.random(_GRID)

    @property
    def has_overflowed(self) -> bool:
        return not np.isfinite(self._vector).all()

    def step(self, *, normalise: bool) -> None:
        matrix, field, other = self._matrix, self._field, self._other
        self._vector = self._launch(
            "power_iteration",
            lambda: matrix @ self._vector,
            flops=2 * matrix.size,
            moved=matrix.nbytes + 2 * self._vector.nbytes,
        )
        if normalise:
            self._vector /= self._vector.max()
        for block in self._blocks:
            self._launch(
                f"matmul_{block.dtype}",
                partial(np.matmul, block, block),
                flops=2 * _BLOCK**3,
                moved=2 * block.nbytes,
            )
        self._launch("dot", lambda: field @ other, flops=2 * _GRID, moved=2 * field.nbytes)
        self._launch(
            "vector_add",
            lambda: np.add(field, other, out=field),
            flops=_GRID,
            moved=3 * field.nbytes,
        )

    def _launch(self, name: str, kernel: Callable[[], Any], flops: int, moved: int) -> NDArray[Any]:
        start_ns = time.perf_counter_ns()
        with np.errstate(over="ignore", invalid="ignore"):
            result: NDArray[Any] = kernel()
        duration_ns = time.perf_counter_ns() - start_ns
        self._client.send(
            {
                "kernel": name,
                "duration_ns": duration_ns,
                "time_source": "host",
                "precision": str(result.dtype),
                "flops": flops,
                "dram_bytes": moved,
                "result_abs_max": float(np.maximum(result.max(), -result.min())),
            }
        )
        return result


def run(endpoint: str, job_id: str, seconds: float, stop: threading.Event) -> None:
    started = time.monotonic()
    ceilings = measure_cpu(min(2.0, seconds / 5))
    with Client(endpoint, job_id=job_id, ceilings=asdict(ceilings)) as client:
        solver = Solver(client)
        elapsed = 0.0
        while elapsed < seconds or not solver.has_overflowed:
            solver.step(normalise=elapsed < seconds / 2)
            if stop.wait(0.05):
                break
            elapsed = time.monotonic() - started


if __name__ == "__main__":
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    run(sys.argv[1], sys.argv[2], float(sys.argv[3]), stopped)

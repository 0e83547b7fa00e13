"""The job of `finitewatch demo`: a small solver with a real bug.

    python -m finitewatch.cli.demo_job ENDPOINT JOB_ID SECONDS

It finds a matrix's largest eigenvector by power iteration. Four ranks, all in this process, each
hold a quarter of the rows. Half-way through it stops normalising its vector, which then grows some
200 times per step until float32 overflows on the rank with the largest rows. Times are measured,
FLOPs and bytes follow from the shapes, and all else is read from the kernels' outputs.
"""

import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finitewatch.agent.census.census import census
from finitewatch.agent.client.client import InternalClient
from finitewatch.protocol.tensor_records import KINDS, Record, Role
from finitewatch.reports.roofline.measure_cpu import measure_cpu

_ORDER, _BLOCK, _GRID = 4096, 768, 1 << 23
_ROW_SCALES = (4e-5, 4e-5, 0.4, 4e-5)  # by rank
_LEAD_UP_STEPS = 16
_LARGEST = float(np.finfo(np.float32).max)
_RESULT = {"phase": "forward", "module": "power_iteration", "tensor": "output", "dtype": "float32"}


class Steps:
    """Reports each rank's steps, as `finitewatch run` does for a training job."""

    def __init__(self, clients: list[InternalClient]) -> None:
        self._clients, self._step = clients, 0
        self._fault: dict[str, int] = {}
        self._lead_up: deque[dict[str, Any]] = deque(maxlen=_LEAD_UP_STEPS)

    def report(self, parts: list[NDArray[Any]]) -> None:
        """`parts` are the ranks' results, which they then exchange."""
        step, self._step = self._step, self._step + 1
        whole, when = census(np.concatenate(parts)), {"turn": step, "step": step}
        is_first = whole.invalid > 0 and not self._fault
        if is_first:
            self._fault = {"fault_turn": step, "fault_step": step}
        elif not self._fault:
            self._lead_up.append({"step": step, "headroom": _LARGEST / (whole.abs_max or 1)})
        for client, own in zip(self._clients, map(census, parts), strict=True):
            rows: list[dict[str, Any]] = [
                {"record": Record.STEP, "step_source": "job", "damaged": int(whole.invalid > 0)}
            ]
            if is_first:
                role, found = (Role.ORIGIN, own) if own.invalid else (Role.RECEIVED, whole)
                counts = {name: getattr(found, name) for name in (*KINDS, "elements")}
                rows += [{"record": Record.TENSOR, "role": role} | _RESULT | counts]
                rows += [{"record": Record.LEAD_UP} | each for each in self._lead_up]
            client.send_tensor_records([when | row | self._fault for row in rows])


class Solver:
    def __init__(self, clients: list[InternalClient]) -> None:
        random = np.random.default_rng()
        self._clients, self._steps = clients, Steps(clients)
        shape = _ORDER // len(clients), _ORDER
        self._rows = [scale * random.random(shape, dtype=np.float32) for scale in _ROW_SCALES]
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
        field, other = self._field, self._other
        parts = [
            self._launch(
                "power_iteration",
                partial(np.matmul, rows, self._vector),
                flops=2 * rows.size,
                moved=rows.nbytes + self._vector.nbytes,
                rank=rank,
            )
            for rank, rows in enumerate(self._rows)
        ]
        self._steps.report(parts)
        self._vector = np.concatenate(parts)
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

    def _launch(
        self, name: str, kernel: Callable[[], Any], flops: int, moved: int, rank: int = 0
    ) -> NDArray[Any]:
        start_ns = time.perf_counter_ns()
        with np.errstate(over="ignore", invalid="ignore"):
            result: NDArray[Any] = kernel()
        duration_ns = time.perf_counter_ns() - start_ns
        self._clients[rank].send(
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
    connect = partial(InternalClient, endpoint, job_id=job_id, ceilings=asdict(ceilings))
    with ExitStack() as stack:
        ranks = range(len(_ROW_SCALES))
        solver = Solver(
            [stack.enter_context(connect(rank=n, world_size=len(ranks))) for n in ranks]
        )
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

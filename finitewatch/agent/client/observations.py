"""Implements `Client.observe`.

A GPU's counts arrive later. The job's own calls collect them, and never the background thread.
"""

import operator
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from finitewatch.agent.census.census import census
from finitewatch.agent.census.counts import Counts, headroom
from finitewatch.agent.census.kinds import is_torch
from finitewatch.agent.client.launches import MAX_WAITING
from finitewatch.agent.client.tensor_rows import TensorRows
from finitewatch.protocol.tensor_records import MAX_COUNT, PHASES, Record, Row

if TYPE_CHECKING:
    from finitewatch.agent.census.counts import Reading
    from finitewatch.agent.census.readings import Readings


class Observations:
    def __init__(self, rows: TensorRows, drop: Callable[[int, str], None]) -> None:
        self._rows = rows
        self._drop = drop
        self._readings: Readings | None = None
        self._pending: deque[tuple[Row, Reading]] = deque()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, name: str, array: Any, step: int | None, phase: str) -> None:
        if phase not in PHASES:
            raise ValueError(f"phase must be one of {', '.join(PHASES)}, not {phase!r}")
        if step is not None and not 0 <= (step := operator.index(step)) <= MAX_COUNT:
            raise ValueError(f"step must be from 0 to 2**48 - 1, not {step}")
        row = {"record": Record.OBSERVED, "module": str(name), "step": step, "phase": phase}
        if is_torch(array) and array.is_cuda:
            self._launch(row, array)
            return
        found = census(array)
        counts = Counts(found.nan, found.posinf, found.neginf, found.abs_max or 0.0)
        self._finish(row | {"elements": found.elements}, counts, found.dtype)

    def wait(self, deadline: float) -> bool:
        while self._pending and not _is_capturing():
            self._collect()
            if self._pending and time.monotonic() >= deadline:
                break
            time.sleep(0.001 if self._pending else 0)
        return not self._pending

    def abandon(self, why: str = "the GPU had not counted them when the client closed") -> None:
        with self._lock:
            self._drop(len(self._pending), why)
            self._pending.clear()
            self._readings = None

    def _launch(self, row: dict[str, Any], tensor: Any) -> None:
        from finitewatch.agent.census.of_torch import shape_of
        from finitewatch.agent.census.readings import Readings

        if _is_capturing():  # a CUDA graph capture runs no kernel, so the tensor has no values
            return
        with self._lock:
            self._collect()
            if len(self._pending) >= MAX_WAITING:
                self._drop(1, f"{MAX_WAITING} observed tensors are already waiting for the GPU")
                return
            readings = self._readings = self._readings or Readings()
            try:
                reading = readings.take(tensor)
            except RuntimeError as error:
                self._drop(1, f"the GPU could not count a tensor: {error}")
                return
            self._pending.append((row | {"elements": shape_of(tensor)[1]}, reading))
            self._collect()

    def _collect(self) -> None:
        with self._lock:
            try:
                if self._readings is not None and self._readings.poll():
                    self._readings.seal()  # one block is copied to the host while the next fills
            except RuntimeError as error:  # the device has failed; the job's own calls will raise
                self.abandon(f"the GPU could not count a tensor: {error}")
            while self._pending and (counts := self._pending[0][1].counts) is not None:
                row, reading = self._pending.popleft()
                self._finish(row, counts, reading.dtype)

    def _finish(self, row: Row, counts: Counts, dtype: str) -> None:
        found = {"dtype": dtype, "headroom": headroom(counts.abs_max, dtype)}
        self._rows.add([{**row, **counts._asdict(), **found}])


def _is_capturing() -> bool:
    import torch

    try:
        return bool(torch.cuda.is_current_stream_capturing())
    except RuntimeError:
        return False

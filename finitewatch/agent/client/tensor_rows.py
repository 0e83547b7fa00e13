"""Buffers tensor records as dicts, because building a table for each would be slow."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from finitewatch.agent.client.launches import MAX_WAITING
from finitewatch.agent.client.outbox import URGENT_EVERY_SECONDS
from finitewatch.protocol.tensor_records import Row, is_evidence, to_tensor_table

LINGER_SECONDS = 2.0  # for rows without NaN or Inf; the daemon's cost is per batch


class TensorRows:
    def __init__(self, on_full: Callable[[], None], on_invalid: Callable[[float], None]) -> None:
        """`on_invalid` takes the time by which the rows should be sent."""
        self._waiting: deque[Row] = deque()
        self._on_full = on_full
        self._on_invalid = on_invalid
        self._hurried_at = -math.inf

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, rows: Sequence[Row]) -> None:
        self._waiting.extend(rows)
        now = time.monotonic()
        if len(self._waiting) >= MAX_WAITING:
            self._on_full()
        elif any(map(is_evidence, rows)) and now >= self._hurried_at:
            self._hurried_at = max(now, self._hurried_at + URGENT_EVERY_SECONDS)
            self._on_invalid(self._hurried_at)

    def take_tables(self) -> Iterable[pa.Table]:
        """The caller holds the client's lock."""
        rows = [self._waiting.popleft() for _ in range(len(self._waiting))]
        return [to_tensor_table(rows)] if rows else []

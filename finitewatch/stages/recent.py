"""The latest clean or quarantined records of all jobs, within a number of bytes."""

from collections import deque
from collections.abc import Sequence

import polars as pl

from finitewatch.stages.names import JOB, NODE, RANK, RECEIVED, RECORD
from finitewatch.wire.columns import KERNEL

_COLUMN_OVERHEAD_BYTES = 512
_PROVENANCE = {
    RECORD: pl.Int64(),
    RECEIVED: pl.Datetime("ns", "UTC"),
    NODE: pl.String(),
    RANK: pl.Int64(),
    KERNEL: pl.String(),
}
_CELL = {"metric": pl.String(), "kind": pl.String(), "cause": pl.String(), "value": pl.Float64()}
SCHEMAS = {"clean": _PROVENANCE, "quarantine": _PROVENANCE | _CELL}


class Recent:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._frames: deque[tuple[pl.DataFrame, int]] = deque()
        self._bytes = 0

    def add(self, frame: pl.DataFrame) -> int:
        """Returns the number of rows that had to go. The newest frame always stays."""
        if not frame.height:
            return 0
        size = int(frame.estimated_size()) + frame.width * _COLUMN_OVERHEAD_BYTES
        self._frames.append((frame, size))
        self._bytes += size
        evicted = 0
        while self._bytes > self._max_bytes and len(self._frames) > 1:
            oldest, size = self._frames.popleft()
            self._bytes -= size
            evicted += oldest.height
        return evicted

    def frames(self) -> tuple[pl.DataFrame, ...]:
        return tuple(frame for frame, _ in self._frames)


def records_of(
    frames: Sequence[pl.DataFrame], which: str, job_id: str, since_ns: int
) -> pl.DataFrame:
    """`since_ns` keeps out the records of an expired job that had the same id."""
    mine = (pl.col(JOB) == job_id) & (pl.col(RECEIVED).dt.epoch("ns") >= since_ns)
    parts = [part.drop(JOB) for frame in frames if (part := frame.filter(mine)).height]
    empty = pl.DataFrame(schema=SCHEMAS[which])
    return pl.concat([empty, *parts], how="diagonal_relaxed").sort(RECORD, maintain_order=True)

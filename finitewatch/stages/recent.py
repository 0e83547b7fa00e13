"""The latest clean or quarantined records of all jobs, within a number of bytes."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import polars as pl

from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.stages.column_names import JOB, NODE, RANK, RECEIVED, RECORD
from finitewatch.stages.text import with_copied_text

_COLUMN_OVERHEAD_BYTES = 512
_SMALL_BYTES = 256 << 10
# The tail of a frame keeps the whole frame in memory. This allows that up to 1.5 times the limit.
_MOST_HELD = 1.5
_PROVENANCE = {
    RECORD: pl.Int64(),
    RECEIVED: pl.Datetime("ns", "UTC"),
    NODE: pl.String(),
    RANK: pl.Int64(),
    KERNEL: pl.String(),
}
_CELL = {"metric": pl.String(), "kind": pl.String(), "cause": pl.String(), "value": pl.Float64()}
SCHEMAS = {"clean": _PROVENANCE, "quarantine": _PROVENANCE | _CELL}


class RecentRecords:
    def __init__(self) -> None:
        self._frames: deque[tuple[pl.DataFrame, int]] = deque()
        self._bytes = 0
        self._slice: pl.DataFrame | None = None  # the last frame, if it is such a tail

    def add(self, frame: pl.DataFrame, max_bytes: int) -> int:
        """Returns the number of rows that were evicted."""
        if not (rows := frame.height):
            return 0
        whole = size_of(frame)
        while frame.height and size_of(frame) > max_bytes:
            frame = frame.tail(frame.height // 2)
        # A copy costs a tenth of a pass, so it is put off: under load, the next pass evicts it.
        if whole > _MOST_HELD * max_bytes:
            frame = _copy(frame)
        evicted, is_slice = rows - frame.height, max_bytes < whole <= _MOST_HELD * max_bytes
        if frame.height:
            frame = self._joined_with_last(frame, min(_SMALL_BYTES, max_bytes // 16))
            self._frames.append((frame, size_of(frame)))
            self._bytes += size_of(frame)
        while self._bytes > max_bytes:
            oldest, size = self._frames.popleft()
            self._bytes -= size
            evicted += oldest.height
        if self._slice is not None:
            self._frames = deque(
                (_copy(kept) if kept is self._slice else kept, size) for kept, size in self._frames
            )
        self._slice = frame if is_slice else None
        return evicted

    def frames(self) -> tuple[pl.DataFrame, ...]:
        return tuple(frame for frame, _ in self._frames)

    def _joined_with_last(self, frame: pl.DataFrame, small_bytes: int) -> pl.DataFrame:
        """Small frames are joined, since each column of text takes 8 KiB however short it is."""
        if not self._frames:
            return frame
        last, size = self._frames[-1]
        if size + size_of(frame) > small_bytes or last.schema != frame.schema:
            return frame
        self._frames.pop()
        self._bytes -= size
        return with_copied_text(pl.concat([last, frame], rechunk=True))


def _copy(frame: pl.DataFrame) -> pl.DataFrame:
    return with_copied_text(frame[np.arange(frame.height)])


def size_of(frame: pl.DataFrame) -> int:
    views = 16 * frame.height * frame.dtypes.count(pl.String())  # which the estimate leaves out
    return int(frame.estimated_size()) + views + frame.width * _COLUMN_OVERHEAD_BYTES


def records_of(
    frames: Sequence[pl.DataFrame], which: str, job_id: str, since_ns: int
) -> pl.DataFrame:
    """`since_ns` keeps out the records of an expired job that had the same id."""
    mine = (pl.col(JOB) == job_id) & (pl.col(RECEIVED).dt.epoch("ns") >= since_ns)
    parts = [part.drop(JOB) for frame in frames if (part := frame.filter(mine)).height]
    empty = pl.DataFrame(schema=SCHEMAS[which])
    records = pl.concat([empty, *parts], how="diagonal_relaxed").sort(RECORD, maintain_order=True)
    # A counter that came both signed and unsigned is now Int128, which Arrow does not have.
    return records.cast({pl.Int128: pl.Decimal(38, 0)})

"""Brings the rows of each dispatch together, in bounded memory.

Any later row of a long file can belong to an earlier launch. So the rows are kept in a temporary
file until the end, and are then read back by ranges of dispatch ids.
"""

import io
import math
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np
import polars as pl

from finitewatch.files.readers.errors import ReadError
from finitewatch.protocol.kernel_records import DISPATCH

_CELLS_PER_RANGE = 1 << 22
_SAMPLES_PER_RANGE = 64
_ID = pl.col(DISPATCH).cast(pl.Float64).fill_nan(None).fill_null(-1).clip(-1, 2.0**64)


class _Stored(NamedTuple):
    start: int
    size: int
    lowest: float
    highest: float


class ByDispatch:
    def __init__(self) -> None:
        self._frames: list[pl.DataFrame] = []  # until there are too many
        self._stored: list[_Stored] = []
        self._samples: list[float] = []  # of the ids. Each stands for as many cells
        self._file: IO[bytes] | None = None
        self._cells = 0

    def add(self, frame: pl.DataFrame) -> None:
        self._frames.append(frame)
        self._cells += frame.height * frame.width
        if self._cells > _CELLS_PER_RANGE:
            try:
                while self._frames:
                    self._store(self._frames.pop(0))
            except OSError as error:
                where = f"{tempfile.gettempdir()}, or in $TMPDIR"
                raise ReadError(f"a large file needs room in {where}: {error.strerror}") from None

    def ranges(self) -> Iterator[list[pl.DataFrame]]:
        """For each range of ids, the rows that it has in each frame, in the order of adding."""
        if self._file is None:
            yield self._frames
            return
        cuts = sorted(set(sorted(self._samples)[_SAMPLES_PER_RANGE::_SAMPLES_PER_RANGE]))
        for low, high in pairwise([-math.inf, *cuts, math.inf]):
            frames = []
            for stored in self._stored:
                if stored.highest >= low and stored.lowest < high:
                    self._file.seek(stored.start)
                    frame = pl.read_ipc(io.BytesIO(self._file.read(stored.size)))
                    frames.append(frame.filter(_ID.is_between(low, high, "left")))
            if frames := [frame for frame in frames if frame.height]:
                yield frames

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def _store(self, frame: pl.DataFrame) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        if ids := frame.select(_ID.sort()).to_series().to_list():
            step = max(1, _CELLS_PER_RANGE // _SAMPLES_PER_RANGE // frame.width)
            self._samples += ids[::step]
            frame.write_ipc(content := io.BytesIO(), compression="lz4")
            start = self._file.seek(0, io.SEEK_END)
            self._stored.append(
                _Stored(start, self._file.write(content.getvalue()), ids[0], ids[-1])
            )


def distinct_rows(keys: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct row's first index, and each row's group: a, b, a gives [0, 1], [0, 1, 0]."""
    first = keys.with_row_index("_at").select(pl.col("_at").min().over(keys.columns))
    return np.unique(first.to_series().to_numpy(), return_inverse=True)

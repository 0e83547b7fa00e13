"""Joins the reruns of a program, each of which collected a few counters, into whole dispatches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from finitewatch.files.readers.amd.long import PROCESS, ROWS
from finitewatch.files.readers.amd.names import END, GRID, OF_DISPATCH, START
from finitewatch.files.readers.by_dispatch import ByDispatch, distinct_rows
from finitewatch.protocol.kernel_records import DISPATCH, DURATION, KERNEL, TIME_SOURCE

_OCCURRENCE = "_occurrence"


def join_by_id(frames: Iterable[pl.DataFrame], *, has_runs: bool = False) -> Iterator[pl.DataFrame]:
    """For passes that number their dispatches alike. Reads all frames before it gives the first.

    With `has_runs`, a dispatch that has the same counters again at another time is another launch:
    processes in containers have the same id in every run.
    """
    dispatches = ByDispatch()
    for frame in frames:
        dispatches.add(frame)
    keys = (PROCESS, DISPATCH, KERNEL, GRID)
    for parts in dispatches.ranges():
        yield _join(_with_runs(parts, keys) if has_runs else parts, (*keys, _OCCURRENCE))


def _with_runs(frames: list[pl.DataFrame], keys: Sequence[str]) -> list[pl.DataFrame]:
    rows = pl.concat(frames, how="diagonal_relaxed")
    if START not in rows:
        return frames
    given = pl.struct(pl.all().is_null()).hash()
    same = [*(key for key in keys if key in rows), given]
    return [rows.with_columns(pl.col(START).rank("dense").over(same).alias(_OCCURRENCE))]


def join_by_order(passes: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """The n-th launch of a kernel at one grid size is the same dispatch in every pass."""
    counted = [
        frame.with_columns(
            pl.int_range(pl.len()).over(n for n in (KERNEL, GRID) if n in frame).alias(_OCCURRENCE)
        )
        for frame in passes
    ]
    return _join(counted, (KERNEL, GRID, _OCCURRENCE))


def sorted_by_id(frame: pl.DataFrame) -> pl.DataFrame:
    """Restores the launch order, if the ids are unique: a spreadsheet may have sorted the rows."""
    has_ids = DISPATCH in frame and frame[DISPATCH].is_unique().all()
    return frame.sort(DISPATCH) if has_ids else frame


def _join(frames: Sequence[pl.DataFrame], keys: Sequence[str]) -> pl.DataFrame:
    """As in rocprof-compute, a counter that several passes collected takes its last value."""
    frames = [frame.cast({KERNEL: pl.Categorical}) for frame in frames]
    keys = [key for key in keys if all(key in frame for frame in frames)]
    identities = pl.concat([frame.select(keys) for frame in frames], how="vertical_relaxed")
    firsts, dispatch = distinct_rows(identities)
    owners = np.split(dispatch, np.cumsum([frame.height for frame in frames])[:-1])

    found: dict[str, list[tuple[pl.Series, np.ndarray]]] = defaultdict(list)
    for frame, owner in zip(frames, owners, strict=True):
        for column in frame:
            found[column.name].append((column, owner))
    describing = {KERNEL, *OF_DISPATCH.values()}
    picked = [
        _pick(parts, len(firsts), last=name not in describing)
        for name, parts in found.items()
        if name not in (ROWS, _OCCURRENCE, TIME_SOURCE)
    ]
    joined = pl.DataFrame(picked).cast({KERNEL: pl.String})
    if DURATION not in joined:
        return joined
    if len(firsts) < len(dispatch):
        duration = _median_durations(frames, owners)
        # The median belongs to no one pass, so the timestamps become 0 and the median. Real
        # timestamps exceed 2**53, where a float could not hold the median's fraction.
        joined = joined.with_columns(duration, duration.alias(END), pl.lit(0.0).alias(START))
    return joined.with_columns(pl.lit("device").alias(TIME_SOURCE))


def _pick(parts: Sequence[tuple[pl.Series, np.ndarray]], size: int, *, last: bool) -> pl.Series:
    values = pl.concat([part.to_frame() for part, _ in parts], how="vertical_relaxed").to_series()
    given = np.flatnonzero(values.is_not_null().to_numpy())[:: 1 if last else -1]
    source = np.full(size, -1)
    source[np.concatenate([owner for _, owner in parts])[given]] = given
    return values.gather(pl.Series(pa.array(source, mask=source < 0)))


def _median_durations(frames: Sequence[pl.DataFrame], owners: Sequence[np.ndarray]) -> pl.Series:
    """The median is over the file's rows, so a pass with more counters has more weight."""
    duration, rows = pl.col(DURATION), pl.col(ROWS)
    timings = pl.concat(
        pl.DataFrame({"dispatch": owner}).with_columns(
            frame[DURATION].cast(pl.Float64) if DURATION in frame else _no_duration(),
            frame[ROWS].cast(pl.Int64) if ROWS in frame else pl.lit(1, pl.Int64).alias(ROWS),
        )
        for frame, owner in zip(frames, owners, strict=True)
    ).with_columns(rows * duration.is_not_null())
    twice_so_far = 2 * rows.cum_sum()
    low = duration.filter(twice_so_far >= rows.sum()).first()
    high = duration.filter(twice_so_far > rows.sum()).first()
    medians = timings.sort(DURATION).group_by("dispatch").agg((low + high) / 2)
    return medians.sort("dispatch")[DURATION]


def _no_duration() -> pl.Expr:
    return pl.lit(None, pl.Float64).alias(DURATION)


def without_bookkeeping(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.drop([name for name in frame.columns if name.startswith("_")])

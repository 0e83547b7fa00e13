"""A workload folder of rocprof-compute or Omniperf, in the layouts from 2022 to 2026."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import polars as pl
import pyarrow as pa

from finitewatch.files.readers.amd.long import is_long, long_frames
from finitewatch.files.readers.amd.machine import machine_beside
from finitewatch.files.readers.amd.passes import (
    join_by_id,
    join_by_order,
    sorted_by_id,
    without_bookkeeping,
)
from finitewatch.files.readers.amd.wide import wide_tables
from finitewatch.files.readers.capture import Capture, ReadContext, to_tables
from finitewatch.files.readers.files import Head, files_in, plain_name
from finitewatch.protocol.kernel_records import (
    ACCUMULATOR,
    DISPATCH,
    DURATION,
    KERNEL,
    PASS_FILES,
    TEXT_COLUMNS,
    of_pass,
)

_PASS = re.compile(r"(pmc_perf_\d+|results_(pmc_perf|sqc?_)\w*)\.csv")
_LEVEL = re.compile(r"(sqc?_\w+)\.csv")


def is_joined(path: Path) -> bool:
    return plain_name(path) == "pmc_perf.csv"


def is_pass(path: Path) -> bool:
    return _PASS.fullmatch(plain_name(path)) is not None


def is_level(path: Path) -> bool:
    """A file such as SQ_LEVEL_WAVES.csv. SQ_ACCUM_PREV_HIRES means something else in each."""
    return _LEVEL.fullmatch(plain_name(path)) is not None


def recognises(head: Head) -> bool:
    return is_joined(head.path) or is_long(head)


def read(path: Path, context: ReadContext) -> Capture:
    return read_passes([path], context)


def read_passes(paths: Sequence[Path], context: ReadContext) -> Capture:
    machine = machine_beside(paths[0], context)
    is_workload = len(paths) > 1 or is_joined(paths[0])
    levels = [path for path in files_in(paths[0].parent) if is_level(path) and is_workload]
    if levels or (len(paths) == 1 and not is_long(Head(paths[0]))):
        machine = machine.with_facts({PASS_FILES: len(levels)})
    return Capture(machine, _with_levels(_tables(paths, context), levels, context))


def _tables(paths: Sequence[Path], context: ReadContext) -> Iterator[pa.Table]:
    if all(is_long(Head(path)) for path in paths):
        frames = (
            _name_accumulator(each, path) for path in paths for each in long_frames(path, context)
        )
        yield from to_tables(map(without_bookkeeping, join_by_id(frames)))
    elif len(paths) == 1:
        yield from wide_tables(paths[0], context)
    else:
        passes = {path: _name_accumulator(_read_whole(path, context), path) for path in paths}
        joined = join_by_order(passes.values())
        _compare_lengths(passes, joined.height, context)
        yield from to_tables([joined])


def _name_accumulator(frame: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Names the accumulator column after the file, whose name says what was accumulated."""
    level = _LEVEL.fullmatch(plain_name(path).removeprefix("results_"))
    name = of_pass(level[1].upper(), ACCUMULATOR) if level else None
    return frame.rename({ACCUMULATOR: name}, strict=False) if name and name not in frame else frame


def _read_whole(path: Path, context: ReadContext) -> pl.DataFrame:
    frames = map(pl.DataFrame, _tables([path], context))
    return sorted_by_id(pl.concat(frames, how="diagonal_relaxed"))


def _with_levels(
    tables: Iterable[pa.Table], paths: Sequence[Path], context: ReadContext
) -> Iterator[pa.Table]:
    levels = {path: _read_whole(path, context) for path in paths}
    start = 0
    for table in tables:
        names, arrays = table.column_names, table.columns
        for path, frame in levels.items():
            rows = _matching_rows(frame, table, start)
            if rows[KERNEL].ne(pl.Series(table[KERNEL]).head(rows.height)).any():
                context.remark(f"{path} has its kernels in another order; its metrics are doubtful")
            level = plain_name(path).removesuffix(".csv").upper()
            for column in pl.concat([rows, rows.clear(table.num_rows - rows.height)]):
                name = of_pass(level, column.name)
                if column.name not in (*TEXT_COLUMNS, DURATION, DISPATCH):
                    if name in names:
                        del arrays[names.index(name)], names[names.index(name)]
                    names.append(name)
                    arrays.append(column.to_arrow())
        start += table.num_rows
        yield pa.table(arrays, names)
    _compare_lengths(levels, start, context)


def _matching_rows(level: pl.DataFrame, table: pa.Table, start: int) -> pl.DataFrame:
    """Matches rows by position, as the profiler does, or by id if the table was re-sorted."""
    if DISPATCH in level and DISPATCH in table.schema.names:
        ids = pl.DataFrame(table.select([DISPATCH])).cast(level[DISPATCH].dtype)
        if not ids.to_series().is_sorted() and level[DISPATCH].is_unique().all():
            return ids.join(level, DISPATCH, "left", maintain_order="left")
    return level.slice(start, table.num_rows)


def _compare_lengths(
    passes: dict[Path, pl.DataFrame], dispatches: int, context: ReadContext
) -> None:
    for path, frame in passes.items():
        if frame.height != dispatches:
            context.remark(
                f"{path} has {frame.height} dispatches and the workload has {dispatches}; "
                "is one of them cut short?"
            )

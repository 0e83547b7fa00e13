"""A workload folder of rocprof-compute or Omniperf, in the layouts from 2022 to 2026."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import polars as pl
import pyarrow as pa

from finitewatch.files.readers.amd.long import is_long, long_frames
from finitewatch.files.readers.amd.machine import machine_beside
from finitewatch.files.readers.amd.passes import (
    by_id,
    join_by_id,
    join_by_order,
    without_bookkeeping,
)
from finitewatch.files.readers.amd.wide import wide_tables
from finitewatch.files.readers.capture import Capture, Reading, in_pieces
from finitewatch.files.readers.files import Head, files_in, plain_name
from finitewatch.protocol import kernel_records

_PASS = re.compile(r"(pmc_perf_\d+|results_(pmc_perf|sqc?_)\w*)\.csv")
_LEVEL = re.compile(r"(sqc?_\w+)\.csv")


def is_joined(path: Path) -> bool:
    return plain_name(path) == "pmc_perf.csv"


def is_pass(path: Path) -> bool:
    return _PASS.fullmatch(plain_name(path)) is not None


def is_level(path: Path) -> bool:
    """A pass of its own, because SQ_ACCUM_PREV_HIRES means something else in each."""
    return _LEVEL.fullmatch(plain_name(path)) is not None


def recognises(head: Head) -> bool:
    return is_joined(head.path) or is_long(head)


def read(path: Path, reading: Reading) -> Capture:
    return read_passes([path], reading)


def read_passes(paths: Sequence[Path], reading: Reading) -> Capture:
    machine = machine_beside(paths[0], reading)
    is_workload = len(paths) > 1 or is_joined(paths[0])
    levels = [path for path in files_in(paths[0].parent) if is_level(path) and is_workload]
    if levels or (len(paths) == 1 and not is_long(Head(paths[0]))):
        machine = machine.with_facts({kernel_records.PASS_FILES: len(levels)})
    return Capture(machine, _with_levels(_tables(paths, reading), levels, reading))


def _tables(paths: Sequence[Path], reading: Reading) -> Iterator[pa.Table]:
    if all(is_long(Head(path)) for path in paths):
        frames = (_named(each, path) for path in paths for each in long_frames(path, reading))
        yield from in_pieces([without_bookkeeping(join_by_id(frames))])
    elif len(paths) == 1:
        yield from wide_tables(paths[0], reading)
    else:
        passes = {path: _named(_whole(path, reading), path) for path in paths}
        joined = join_by_order(passes.values())
        _compare_lengths(passes, joined.height, reading)
        yield from in_pieces([joined])


def _named(frame: pl.DataFrame, path: Path) -> pl.DataFrame:
    """The file's name says what its accumulator holds."""
    level = _LEVEL.fullmatch(plain_name(path).removeprefix("results_"))
    name = kernel_records.of_pass(level[1].upper(), kernel_records.ACCUMULATOR) if level else None
    return (
        frame.rename({kernel_records.ACCUMULATOR: name}, strict=False)
        if name and name not in frame
        else frame
    )


def _whole(path: Path, reading: Reading) -> pl.DataFrame:
    return by_id(pl.concat(map(pl.DataFrame, _tables([path], reading)), how="diagonal_relaxed"))


def _with_levels(
    tables: Iterable[pa.Table], paths: Sequence[Path], reading: Reading
) -> Iterator[pa.Table]:
    levels = {path: _whole(path, reading) for path in paths}
    start = 0
    for table in tables:
        names, arrays = table.column_names, table.columns
        for path, frame in levels.items():
            rows = _matching(frame, table, start)
            if (
                rows[kernel_records.KERNEL]
                .ne(pl.Series(table[kernel_records.KERNEL]).head(rows.height))
                .any()
            ):
                reading.remark(f"{path} has its kernels in another order; its metrics are doubtful")
            level = plain_name(path).removesuffix(".csv").upper()
            for column in pl.concat([rows, rows.clear(table.num_rows - rows.height)]):
                name = kernel_records.of_pass(level, column.name)
                if column.name not in (
                    *kernel_records.TEXT_COLUMNS,
                    kernel_records.DURATION,
                    kernel_records.DISPATCH,
                ):
                    if name in names:
                        del arrays[names.index(name)], names[names.index(name)]
                    names.append(name)
                    arrays.append(column.to_arrow())
        start += table.num_rows
        yield pa.table(arrays, names)
    _compare_lengths(levels, start, reading)


def _matching(level: pl.DataFrame, table: pa.Table, start: int) -> pl.DataFrame:
    """By position, as the profiler matches them, unless someone has sorted the table's rows."""
    if kernel_records.DISPATCH in level and kernel_records.DISPATCH in table.schema.names:
        ids = pl.DataFrame(table.select([kernel_records.DISPATCH])).cast(
            level[kernel_records.DISPATCH].dtype
        )
        if not ids.to_series().is_sorted() and level[kernel_records.DISPATCH].is_unique().all():
            return ids.join(level, kernel_records.DISPATCH, "left", maintain_order="left")
    return level.slice(start, table.num_rows)


def _compare_lengths(passes: dict[Path, pl.DataFrame], dispatches: int, reading: Reading) -> None:
    for path, frame in passes.items():
        if frame.height != dispatches:
            reading.remark(
                f"{path} has {frame.height} dispatches and the workload has {dispatches}; "
                "is one of them cut short?"
            )

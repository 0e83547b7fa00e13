"""Converts the pipeline's outputs to rows of history's tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.history.tables import TIME, Table, schema_of
from finitewatch.protocol import tensor_records
from finitewatch.protocol.kernel_records import KERNEL, ROOFLINE_COLUMNS
from finitewatch.protocol.source import Source
from finitewatch.stages import column_names
from finitewatch.stages.kernels.batch import KernelResults
from finitewatch.stages.kernels.running_sums import KernelSums
from finitewatch.stages.tensors.stage import TensorResults
from finitewatch.stages.text import with_copied_text

TIMESTAMP = pl.Datetime("us", "UTC")
_STATISTICS = ("n", "sum", "m2", *column_names.KINDS)
_FIRST, _LAST, _MINUTE = "min:at", "max:at", "_minute"
SUMS_KEYS = (column_names.JOB, KERNEL, _MINUTE)


def quarantine(results: KernelResults) -> pl.DataFrame:
    cells = results.quarantine
    return pl.DataFrame(
        [
            cells[column_names.JOB].alias("job_id"),
            cells[column_names.RECEIVED].cast(TIMESTAMP).alias(TIME),
            cells[column_names.NODE].alias("node"),
            cells[column_names.RANK].alias("rank"),
            cells[column_names.RECORD].alias("record_id"),
            *map(cells.get_column, (KERNEL, "metric", "kind", "cause", "value")),
        ]
    )


def kernel_sums(finished: KernelSums) -> pl.DataFrame:
    """The sums of the roofline's quantities, and of the counters that they are computed from."""
    needed, sums = finished.rules.with_dependencies(ROOFLINE_COLUMNS), finished.sums
    parts = (name.partition(":") for name in sums.columns)
    kept = [f"{what}:{name}" for what, _, name in parts if what in _STATISTICS and name in needed]
    jobs = pc.index_in(
        sums[column_names.JOB].to_arrow(compat_level=pl.CompatLevel.oldest()),
        pa.array(list(finished.spans), pa.large_string()),
    )
    firsts, lasts = np.array(list(finished.spans.values()))[jobs.to_numpy()].T
    times = {_FIRST: firsts, _LAST: lasts}
    times[_MINUTE] = times[_LAST] // (60 * 10**9)
    own = sums[
        [column_names.JOB, KERNEL, column_names.FIRST, column_names.TRAITS, "launches", *kept]
    ]
    return own.hstack([pl.Series(name, values) for name, values in times.items()])


def rooflines(sums: pl.DataFrame) -> pl.DataFrame:
    first, last = ((pl.col(name) // 1000).cast(TIMESTAMP) for name in (_FIRST, _LAST))
    parts = (name.partition(":") for name in sums.columns)
    return sums.sort(column_names.JOB, column_names.FIRST).select(
        pl.col(column_names.JOB).alias("job_id"),
        last.alias(TIME),
        first.alias("first_seen"),
        last.alias("last_seen"),
        KERNEL,
        "launches",
        pl.col(column_names.FIRST).alias("first_record_id"),
        pl.col(column_names.TRAITS).alias("traits"),
        *(pl.col(f"{s}:{name}").alias(f"{name}_{s}") for s, _, name in parts if s in _STATISTICS),
    )


def sums_from_rooflines(stored: pl.DataFrame) -> pl.DataFrame:
    """The inverse of `rooflines`."""
    renamed = {
        name: f"{statistic}:{name.removesuffix(f'_{statistic}')}"
        for name in stored.columns
        for statistic in _STATISTICS
        if name.endswith(f"_{statistic}")
    }
    return stored.select(
        pl.col("first_record_id").alias(column_names.FIRST),
        KERNEL,
        "launches",
        pl.col("traits").alias(column_names.TRAITS),
        *(pl.col(old).alias(new) for old, new in renamed.items()),
    )


def origin(source: Source, at_ns: int) -> dict[str, Any]:
    return {"job_id": source.job_id, TIME: at_ns // 1000, "node": source.node, "rank": source.rank}


def tensors(results: TensorResults, *, only_invalid: bool) -> pl.DataFrame:
    """With only the columns that the batches have, and with FIRST for the order of arrival."""
    messages = results.messages
    origins = pl.DataFrame(
        {
            "job_id": [each.source.job_id for each in messages],
            TIME: [each.at_ns // 1000 for each in messages],
            "node": [each.source.node for each in messages],
            "rank": [each.source.rank for each in messages],
            "attempt": [each.source.attempt for each in messages],
            column_names.FIRST: [each.number for each in messages],
        },
        schema_overrides={"rank": pl.Int64, TIME: TIMESTAMP},
    )
    owners = np.repeat(np.arange(len(messages), dtype=np.uint32), [each.rows for each in messages])
    table = results.table.combine_chunks()
    given = pl.DataFrame(pa.table(table.columns, table.column_names))  # without their metadata
    frame = origins[owners].hstack([each for each in given if each.dtype != pl.Null])
    if not only_invalid:
        return frame
    signs = [pl.col(name) > 0 for name in tensor_records.KINDS if name in frame]
    signs += [pl.col("fault_turn").is_not_null()] if "fault_turn" in frame else []
    return with_copied_text(frame.filter(pl.any_horizontal(signs)) if signs else frame.clear())


def all_tensors(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Joins what `tensors` has returned, with every column and in the order of arrival."""
    known = to_frame(Table.TENSORS, [])
    frame = pl.concat(frames, how="diagonal", rechunk=True)
    if not frame[column_names.FIRST].is_sorted():
        frame = frame.sort(column_names.FIRST, maintain_order=True)
    return pl.concat([known, frame.drop(column_names.FIRST)], how="diagonal")


def to_frame(table: Table, rows: Sequence[dict[str, Any]]) -> pl.DataFrame:
    """Times are given in microseconds."""
    return pl.DataFrame(pa.Table.from_pylist(rows, schema_of(table)))

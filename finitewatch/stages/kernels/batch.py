"""Runs batches that have the same columns through evaluate, filter and aggregate, together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.protocol.source import Source
from finitewatch.stages import column_names
from finitewatch.stages.kernels.aggregate import Sums, aggregate, count_absent
from finitewatch.stages.kernels.evaluate import evaluate, to_records
from finitewatch.stages.kernels.filter import Filtered, filter_invalid
from finitewatch.stages.kernels.layouts import ColumnLayout
from finitewatch.stages.kernels.plan import Plan
from finitewatch.stages.totals.grouping import Grouping, Indices

_CACHED_PLANS = 128

Shape = tuple[bytes, str]  # the schema, and the variables that formulas use


@dataclass(frozen=True, slots=True)
class KernelBatch:
    table: pa.Table
    source: Source
    at_ns: int
    slice: int
    first_record: int
    message: int  # its message's number
    layout: ColumnLayout


@dataclass(frozen=True, slots=True)
class KernelResults:
    batches: Sequence[KernelBatch]
    plan: Plan
    filtered: Filtered
    sums: Sums
    absent: pl.DataFrame


class BatchRunner:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._plans: dict[Shape, Plan] = {}

    def shape(self, batch: KernelBatch) -> Shape:
        return batch.layout.digest, self._catalog.evaluation_key(batch.source.variables)

    def run(self, shape: Shape, batches: Sequence[KernelBatch]) -> KernelResults:
        records = to_records(pa.concat_tables([batch.table for batch in batches]))
        variables = batches[0].source.variables
        plan = self._plans.pop(shape, None) or Plan(
            self._catalog.rules_for(variables), records.schema, variables
        )
        self._plans[shape] = plan
        if len(self._plans) > _CACHED_PLANS:
            del self._plans[next(iter(self._plans))]
        sizes = np.array([batch.table.num_rows for batch in batches])
        origins = _origins(batches, sizes)
        groups = Grouping.of(origins, [column_names.JOB, column_names.SLICE])
        groups.repeat(sizes)
        groups.split(records[KERNEL])
        evaluated = evaluate(records.hstack(_for_each_record(origins, sizes)), plan)
        filtered = filter_invalid(evaluated, plan)
        sums = aggregate(filtered, plan, groups)
        return KernelResults(batches, plan, filtered, sums, count_absent(evaluated, plan))


def _origins(batches: Sequence[KernelBatch], sizes: Indices) -> pl.DataFrame:
    """A row for each batch. Its RECORD is what to add to a row's index to get the record's id."""
    return pl.DataFrame(
        [
            (
                a.source.job_id,
                a.source.node,
                a.source.rank,
                a.slice,
                a.at_ns,
                a.first_record - start,
            )
            for a, start in zip(batches, (sizes.cumsum() - sizes).tolist(), strict=True)
        ],
        schema=dict.fromkeys((column_names.JOB, column_names.NODE), pl.String)
        | dict.fromkeys(
            (column_names.RANK, column_names.SLICE, column_names.RECEIVED, column_names.RECORD),
            pl.Int64,
        ),
        orient="row",
    )


def _for_each_record(origins: pl.DataFrame, sizes: Indices) -> pl.DataFrame:
    return origins[np.repeat(np.arange(len(sizes), dtype=np.uint32), sizes)].with_columns(
        pl.col(column_names.RECEIVED).cast(pl.Datetime("ns", "UTC")),
        pl.col(column_names.RECORD) + pl.int_range(pl.len()),
    )

"""Runs journalled batches of one shape through evaluate, filter and aggregate, as one frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from finitewatch.packs.catalog import Catalog
from finitewatch.stages import names
from finitewatch.stages.aggregate import Sums, aggregate, count_absent
from finitewatch.stages.evaluate import evaluate, to_records
from finitewatch.stages.filter import Filtered, filter_invalid
from finitewatch.stages.grouping import Grouping, Indices
from finitewatch.stages.layouts import Layout
from finitewatch.stages.plan import Plan
from finitewatch.wire.columns import KERNEL
from finitewatch.wire.source import Source

_REMEMBERED_PLANS = 128

Shape = tuple[bytes, str]  # the schema, and the variables that formulas use


@dataclass(frozen=True, slots=True)
class Arrival:
    table: pa.Table
    source: Source
    at_ns: int
    slice: int
    first_record: int
    entry: int
    layout: Layout


@dataclass(frozen=True, slots=True)
class Outcome:
    plan: Plan
    filtered: Filtered
    sums: Sums
    absent: pl.DataFrame


class BatchRunner:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._plans: dict[Shape, Plan] = {}

    def shape(self, arrival: Arrival) -> Shape:
        return arrival.layout.digest, self._catalog.relevant(arrival.source.variables)

    def run(self, shape: Shape, arrivals: Sequence[Arrival]) -> Outcome:
        records = to_records(pa.concat_tables([arrival.table for arrival in arrivals]))
        variables = arrivals[0].source.variables
        plan = self._plans.pop(shape, None) or Plan(
            self._catalog.rules_for(variables), records.schema, variables
        )
        self._plans[shape] = plan
        if len(self._plans) > _REMEMBERED_PLANS:
            del self._plans[next(iter(self._plans))]
        sizes = np.array([arrival.table.num_rows for arrival in arrivals])
        origins = _origins(arrivals, sizes)
        groups = Grouping.of(origins, [names.JOB, names.SLICE])
        groups.repeat(sizes)
        groups.split(records[KERNEL])
        evaluated = evaluate(records.hstack(_for_each_record(origins, sizes)), plan)
        filtered = filter_invalid(evaluated, plan)
        sums = aggregate(filtered, plan, groups)
        return Outcome(plan, filtered, sums, count_absent(evaluated, plan))


def _origins(arrivals: Sequence[Arrival], sizes: Indices) -> pl.DataFrame:
    """Where and when each batch came from, and what turns a row's number into its record's."""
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
            for a, start in zip(arrivals, (sizes.cumsum() - sizes).tolist(), strict=True)
        ],
        schema=dict.fromkeys((names.JOB, names.NODE), pl.String)
        | dict.fromkeys((names.RANK, names.SLICE, names.RECEIVED, names.RECORD), pl.Int64),
        orient="row",
    )


def _for_each_record(origins: pl.DataFrame, sizes: Indices) -> pl.DataFrame:
    return origins[np.repeat(np.arange(len(sizes), dtype=np.uint32), sizes)].with_columns(
        pl.col(names.RECEIVED).cast(pl.Datetime("ns", "UTC")),
        pl.col(names.RECORD) + pl.int_range(pl.len()),
    )

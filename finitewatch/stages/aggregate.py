"""Sums up one filtered batch. The results merge with those of any other batch.

Of each quantity `q` there is `n:q` and `sum:q` over its finite values, and `nan:q`, `posinf:q`,
`neginf:q` and `out_of_range:q` for those left out. What remains of `launches` was absent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from finitewatch.stages.filter import COLUMN, Filtered
from finitewatch.stages.merging import grouped, places_in
from finitewatch.stages.names import FIRST, JOB, NODE, RECORD, SLICE, TRAITS
from finitewatch.stages.plan import Plan
from finitewatch.wire.columns import KERNEL

WINDOW_KEYS = (JOB, SLICE, KERNEL)
_FIRST = pl.col(RECORD).min().alias(FIRST)
_COUNT = pl.len().cast(pl.Int64)


@dataclass(frozen=True, slots=True)
class Sums:
    kernels: pl.DataFrame
    invalid: pl.DataFrame


def aggregate(filtered: Filtered, plan: Plan, keys: Sequence[str] = WINDOW_KEYS) -> Sums:
    own = _FIRST, _COUNT.alias("launches"), pl.col(TRAITS).bitwise_or()
    kernels = grouped(filtered.clean, keys, *own, *plan.statistics)
    quarantine = filtered.quarantine
    left_out = quarantine.filter(quarantine[COLUMN].is_in(plan.aggregated))
    if left_out.height:
        kernels = kernels.hstack(_count_left_out(left_out, kernels, keys))
    return Sums(kernels, count_invalid(quarantine, NODE))


def _count_left_out(
    cells: pl.DataFrame, kernels: pl.DataFrame, keys: Sequence[str]
) -> list[pl.Series]:
    places = places_in(kernels, cells, keys)
    by_name = grouped(cells["kind", COLUMN].with_columns(at=places), ["kind", COLUMN], pl.col("at"))
    return [
        pl.Series(f"{kind}:{column}", np.bincount(at.to_numpy(), minlength=kernels.height))
        for kind, column, at in zip(*by_name.sort("kind", COLUMN), strict=True)
    ]


def count_invalid(quarantine: pl.DataFrame, by: str) -> pl.DataFrame:
    return grouped(quarantine, [JOB, by, "metric", "kind", "cause"], _FIRST, _COUNT.alias("count"))


def count_absent(evaluated: pl.DataFrame, plan: Plan) -> pl.DataFrame:
    gaps = [name for name in plan.counted if evaluated[name].has_nulls()]
    if not gaps:
        return pl.DataFrame()
    counts = evaluated.group_by(JOB, NODE).agg(
        first=pl.concat_list(pl.col(RECORD).filter(pl.col(name).is_null()).min() for name in gaps),
        count=pl.concat_list(pl.col(name).null_count().cast(pl.Int64) for name in gaps),
    )
    labels = pl.Series("metric", [plan.label(name) for name in gaps] * counts.height)
    return (
        counts.explode("first", "count")
        .rename({"first": FIRST})
        .with_columns(labels)
        .filter(pl.col("count") > 0)
    )

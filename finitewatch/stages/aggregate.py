"""Sums up one filtered batch. The results merge with those of any other batch.

Of each quantity `q` there is `n:q` and `sum:q` over its finite values, and `nan:q`, `posinf:q`,
`neginf:q` and `out_of_range:q` for those left out. What remains of `launches` was absent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from finitewatch.stages.filter import COLUMN, Filtered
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
    kernels = filtered.clean.group_by(keys).agg(
        _FIRST,
        _COUNT.alias("launches"),
        pl.col(TRAITS).bitwise_or(),
        *plan.statistics,
    )
    quarantine = filtered.quarantine
    left_out = quarantine.filter(pl.col(COLUMN).is_in(plan.aggregated))
    if left_out.height:
        counts = (
            left_out.group_by(*keys, pl.concat_str("kind", COLUMN, separator=":"))
            .agg(_COUNT)
            .pivot("kind", index=list(keys), values="len")
        )
        kernels = kernels.join(counts, on=list(keys), how="left")
    return Sums(kernels, count_invalid(quarantine, NODE))


def count_invalid(quarantine: pl.DataFrame, by: str) -> pl.DataFrame:
    groups = quarantine.group_by(JOB, by, "metric", "kind", "cause")
    return groups.agg(_FIRST, _COUNT.alias("count"))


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

"""Splits evaluated records by value: one invalid cell leaves the rest of its record in use."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from finitewatch.formula.values import Cause
from finitewatch.stages import names
from finitewatch.stages.plan import Plan
from finitewatch.stages.text import detached
from finitewatch.wire.columns import KERNEL

COLUMN = "_column"
_CARRIED = (names.JOB, names.SLICE, *names.PROVENANCE, KERNEL)
_CAUSE_NAMES = pl.Series(["", *(cause.name.lower() for cause in Cause)])


@dataclass(frozen=True, slots=True)
class Filtered:
    clean: pl.DataFrame  # invalid cells are null
    quarantine: pl.DataFrame  # a row per invalid cell, with its kind and cause


def filter_invalid(evaluated: pl.DataFrame, plan: Plan) -> Filtered:
    dirty = [name for name in plan.checked if evaluated[names.invalid(name)].any()]
    clean = evaluated.with_columns(
        pl.when(~pl.col(names.invalid(name))).then(pl.col(name)).alias(name) for name in dirty
    ).drop(*map(names.invalid, plan.checked), *plan.renamed.values())
    if not dirty:
        return Filtered(clean, _no_cells(evaluated))
    # Finding causes costs several times as much as finding values, so only these rows pay for it.
    suspects = evaluated.filter(pl.any_horizontal(pl.col(names.invalid(name)) for name in dirty))
    return Filtered(clean, detached(_quarantine(suspects, dirty, plan)))


def non_finite_kind(value: pl.Expr) -> pl.Expr:
    infinite = pl.when(value > 0).then(pl.lit("posinf")).otherwise(pl.lit("neginf"))
    return pl.when(value.is_nan()).then(pl.lit("nan")).otherwise(infinite)


def _quarantine(suspects: pl.DataFrame, dirty: list[str], plan: Plan) -> pl.DataFrame:
    traced = [pl.coalesce(plan.cause(name), 0).alias(name) for name in dirty]
    causes = plan.tracing.program.run(suspects, traced)
    flags = suspects.select(pl.col(names.invalid(name)) for name in dirty).to_numpy()
    rows, cells = np.nonzero(flags)
    values = suspects.select(pl.col(name).cast(pl.Float64) for name in dirty).to_numpy()
    value, cause = pl.col("value"), pl.col("cause")
    kind = (
        pl.when(cause.is_in(["sentinel", "bounds"]))
        .then(pl.lit("out_of_range"))
        .otherwise(non_finite_kind(value))
    )
    return (
        suspects.select(_CARRIED)[rows]
        .with_columns(
            pl.Series(COLUMN, dirty).gather(cells),
            metric=pl.Series([plan.label(name) for name in dirty]).gather(cells),
            cause=_CAUSE_NAMES.gather(causes.to_numpy()[rows, cells]),
            value=pl.Series(values[rows, cells]),
        )
        .select(*_CARRIED, COLUMN, "metric", kind.alias("kind"), "cause", "value")
    )


def _no_cells(evaluated: pl.DataFrame) -> pl.DataFrame:
    text = dict.fromkeys((COLUMN, "metric", "kind", "cause"), pl.String())
    carried = {name: evaluated[name].dtype for name in _CARRIED}
    return pl.DataFrame(schema=carried | text | {"value": pl.Float64()})

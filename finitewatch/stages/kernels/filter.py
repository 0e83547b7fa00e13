"""Quarantines invalid values. The other values of the same record stay in use."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from finitewatch.metrics.formula.values import Cause
from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.stages import column_names
from finitewatch.stages.kernels.plan import Plan
from finitewatch.stages.text import with_copied_text
from finitewatch.stages.totals.grouping import Indices

COLUMN, ROW = "_column", "_row"  # where in its batch a cell was
_CARRIED = (column_names.JOB, column_names.SLICE, *column_names.PROVENANCE, KERNEL)
_CAUSE_NAMES = pl.Series(["", *(cause.name.lower() for cause in Cause)])
_KIND_NAMES = pl.Series(["out_of_range", "nan", "posinf", "neginf"])


@dataclass(frozen=True, slots=True)
class Filtered:
    clean: pl.DataFrame  # invalid cells are null
    quarantine: pl.DataFrame  # a row per invalid cell, with its kind and cause


def filter_invalid(evaluated: pl.DataFrame, plan: Plan) -> Filtered:
    dirty, nulled = {}, []
    for name, limited in plan.checked.items():
        column = evaluated.get_column(limited)
        if column.has_nulls():
            is_valid = column.is_finite().fill_null(True).to_numpy()
        else:
            is_valid = np.isfinite(column.to_numpy())  # ten times as fast as Polars
        if not is_valid.all():
            dirty[name] = np.flatnonzero(~is_valid)
            nulled.append(pl.when(pl.Series(is_valid)).then(pl.col(name)).alias(name))
    spent = {*plan.limited, *plan.renamed.values()}
    clean = evaluated[[name for name in evaluated.columns if name not in spent]]
    if not dirty:
        return Filtered(clean, _no_cells(evaluated))
    return Filtered(clean.with_columns(nulled), _quarantine(evaluated, dirty, plan))


def _quarantine(evaluated: pl.DataFrame, dirty: dict[str, Indices], plan: Plan) -> pl.DataFrame:
    """In the order of the records, and within one, of the columns."""
    rows = np.concatenate(list(dirty.values()))
    ends = np.cumsum([len(each) for each in dirty.values()])
    # Finding causes costs several times as much as finding values, so only these rows pay for it.
    has_invalid = np.zeros(evaluated.height, bool)
    has_invalid[rows] = True
    invalid_rows = evaluated[np.flatnonzero(has_invalid)]
    places = has_invalid.cumsum()[rows] - 1
    traced = plan.causes(invalid_rows, dirty)
    values, causes = np.empty(len(rows)), np.full(len(rows), Cause.INPUT)
    for (name, found), end in zip(dirty.items(), ends, strict=True):
        cells = slice(end - len(found), end)
        values[cells] = invalid_rows.get_column(name).to_numpy()[places[cells]]
        if name in traced:
            causes[cells] = traced[name].to_numpy()[places[cells]]

    order = np.argsort(rows, kind="stable")
    columns, values, causes = np.searchsorted(ends, order, "right"), values[order], causes[order]
    is_out = (causes == Cause.SENTINEL) | (causes == Cause.BOUNDS)
    kinds = np.select([is_out, np.isnan(values), values > 0], [0, 1, 2], 3)
    return with_copied_text(invalid_rows[_CARRIED][places[order]]).hstack(
        [
            pl.Series(ROW, rows[order]),
            pl.Series(COLUMN, list(dirty)).gather(columns),
            pl.Series("metric", [plan.label(name) for name in dirty]).gather(columns),
            _KIND_NAMES.gather(kinds).alias("kind"),
            _CAUSE_NAMES.gather(causes).alias("cause"),
            pl.Series("value", values),
        ]
    )


def _no_cells(evaluated: pl.DataFrame) -> pl.DataFrame:
    text = dict.fromkeys((COLUMN, "metric", "kind", "cause"), pl.String())
    carried = {name: evaluated[name].dtype for name in _CARRIED}
    return pl.DataFrame(schema=carried | {ROW: pl.Int64()} | text | {"value": pl.Float64()})

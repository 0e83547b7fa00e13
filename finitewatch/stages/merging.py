"""How rows of sums merge.

A column's prefix says how: `min:`, `max:` and `m2:` (the sum of squared deviations) in their own
ways, and all else by adding.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import polars as pl

from finitewatch.stages.grouping import Indices
from finitewatch.stages.names import FIRST, KINDS, TRAITS

_PLACE = "_place"
_EXTREMES: dict[str, np.ufunc] = {FIRST: np.fmin, "min": np.fmin, "max": np.fmax}


def grouped(rows: pl.DataFrame, keys: Sequence[str], *sums: pl.Expr) -> pl.DataFrame:
    """On tables of this size, the default engine takes nearly twice the CPU."""
    return collected(rows.lazy().group_by(keys).agg(sums))


def collected(query: pl.LazyFrame) -> pl.DataFrame:
    return query.collect(engine="in-memory", optimizations=pl.QueryOptFlags.none())


def merge_rows(rows: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    return grouped(rows, keys, *(_merged(name) for name in rows.columns if name not in keys))


def merge_at(table: pl.DataFrame, places: Indices, sums: Mapping[str, pl.Series]) -> pl.DataFrame:
    """The table, with each row of `sums` merged into the row at its place. `sums` has no keys.

    The result is that of `merge_rows`, but the table is not grouped, and its keys are not touched.
    """
    columns = table.to_dict()
    deviations = [name for name in sums if name.startswith("m2:")]
    with np.errstate(all="ignore"):
        for name, new in sums.items():
            if name not in deviations:
                old = columns[name] if name in columns else new.clear(table.height)
                columns[name] = _merged_at(old, places, new)
    if deviations:
        behind = [f"{statistic}:{name[3:]}" for name in deviations for statistic in ("n", "sum")]
        used = [_PLACE, *deviations, *behind]
        parts = [table.with_row_index(_PLACE), pl.DataFrame({**sums, _PLACE: places})]
        both = pl.concat([p[[n for n in used if n in p]] for p in parts], how="diagonal_relaxed")
        columns |= merge_rows(both, [_PLACE]).sort(_PLACE)[deviations].to_dict()
    return pl.DataFrame(list(columns.values()))


def or_at(bits: npt.NDArray[Any], places: Indices, new: npt.NDArray[Any]) -> None:
    """NumPy has no quick `bitwise_or.at`, and mostly all rows have the same bits."""
    if (new == new[:1]).all():
        bits[places] |= new[:1]
    else:
        np.bitwise_or.at(bits, places, new)


def _merged_at(old: pl.Series, places: Indices, new: pl.Series) -> pl.Series:
    name = new.name
    if extreme := _EXTREMES.get(name.partition(":")[0]):
        values = old.to_numpy().copy()  # with NaN for null, which these skip
        extreme.at(values, places, new.to_numpy())
        return pl.Series(name, values, nan_to_null=True)
    values, added = _numbers(old), _numbers(new)
    values = values.astype(np.result_type(values, added))
    if name.startswith(KINDS):  # few of these are not 0
        some = np.flatnonzero(added != 0)
        places, added = places[some], added[some]
    (or_at if name == TRAITS else np.add.at)(values, places, added)
    return pl.Series(name, values)


def _numbers(column: pl.Series) -> npt.NDArray[Any]:
    return (column.fill_null(0) if column.has_nulls() else column).to_numpy()


def _merged(name: str) -> pl.Expr:
    prefix, _, quantity = name.partition(":")
    column = pl.col(name)
    if name == FIRST or prefix == "min":
        return column.min()
    if prefix == "max":
        return column.max()
    if name == TRAITS:
        return column.bitwise_or()
    if prefix == "m2":
        count, total = pl.col(f"n:{quantity}"), pl.col(f"sum:{quantity}")
        between = (count * (total / count - total.sum() / count.sum()) ** 2).filter(count > 0)
        return column.sum() + between.sum()
    return column.sum()

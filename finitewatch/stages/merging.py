"""How rows of sums merge.

A column's prefix says how: `min:`, `max:` and `m2:` (the sum of squared deviations) in their own
ways, and all else by adding.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import polars as pl

from finitewatch.stages.names import FIRST, TRAITS

_PLACE = "_place"
_UFUNCS: dict[str, np.ufunc] = {FIRST: np.minimum, TRAITS: np.bitwise_or}


def grouped(rows: pl.DataFrame, keys: Sequence[str], *sums: pl.Expr) -> pl.DataFrame:
    """On tables of this size, the default engine takes nearly twice the CPU."""
    return collected(rows.lazy().group_by(keys).agg(sums))


def collected(query: pl.LazyFrame) -> pl.DataFrame:
    return query.collect(engine="in-memory", optimizations=pl.QueryOptFlags.none())


def merge_rows(rows: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    return grouped(rows, keys, *(_merged(name) for name in rows.columns if name not in keys))


def places_in(table: pl.DataFrame, rows: pl.DataFrame, keys: Sequence[str]) -> pl.Series:
    """For each of `rows`, the number of the table's row with the same keys, or null."""
    numbered = table[list(keys)].with_row_index(_PLACE).lazy()
    wanted = rows[list(keys)].lazy()
    found = wanted.join(numbered, list(keys), "left", nulls_equal=True, maintain_order="left")
    return collected(found)[_PLACE]


def merge_at(table: pl.DataFrame, places: pl.Series, sums: pl.DataFrame) -> pl.DataFrame:
    """The table, with each row of `sums` merged into the row at its place. `sums` has no keys.

    The result is that of `merge_rows`, but the table is not grouped, and its keys are not touched.
    """
    sums = sums.hstack([places.alias(_PLACE)])
    if np.bincount(places.to_numpy()).max() > 1:
        sums = merge_rows(sums, [_PLACE])
    # Each row of the table takes one of `sums`. Those that get none take the first, in vain.
    at = sums[_PLACE].to_numpy()
    sources, is_touched = np.zeros(table.height, np.intp), np.zeros(table.height, bool)
    sources[at], is_touched[at] = np.arange(sums.height), True
    untouched = np.flatnonzero(~is_touched)

    columns = {column.name: column for column in table}
    unusual = [name for name in sums.columns if name.startswith(("min:", "max:", "m2:"))]
    for column in sums.drop(_PLACE, *unusual):
        name, new = column.name, _numbers(column).take(sources)
        old = _numbers(columns[name]) if name in columns else np.zeros_like(new)
        new[untouched] = old[untouched] if name == FIRST else 0
        with np.errstate(all="ignore"):
            columns[name] = pl.Series(name, _UFUNCS.get(name, np.add)(old, new))
    if unusual:
        behind = [f"{s}:{name[3:]}" for name in unusual if name[:3] == "m2:" for s in ("n", "sum")]
        used = [_PLACE, *unusual, *behind]
        parts = [table.with_row_index(_PLACE), sums]
        both = pl.concat([p[[n for n in used if n in p]] for p in parts], how="diagonal_relaxed")
        columns |= merge_rows(both, [_PLACE]).sort(_PLACE)[unusual].to_dict()
    return pl.DataFrame(list(columns.values()))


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

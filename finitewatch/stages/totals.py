"""Tables of totals that stay within a bound.

Rows keep their names in the order in which they first appeared. Later ones add up in a row of
their job whose names are null, and when there is no room for even that, in a row whose job is
null too. The outcome depends on the order of the records alone, not on how they were batched.

A column's prefix says how it merges: `min:`, `max:` and `m2:` (the sum of squared deviations)
in their own ways, and all else by adding.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from finitewatch.stages.names import FIRST, JOB, TRAITS


@dataclass(frozen=True, slots=True)
class Bound:
    names: tuple[str, ...]  # the keys that turn null when there is no room
    rows_per_job: int
    named_rows: int
    other_rows: int
    kept: tuple[str, ...] = ()  # keys with few values, which stay
    scope: tuple[str, ...] = (JOB,)

    @property
    def keys(self) -> list[str]:
        return [*self.scope, *self.names, *self.kept]


def merge_rows(rows: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    return rows.group_by(keys).agg(_merged(name) for name in rows.columns if name not in keys)


def add_rows(table: pl.DataFrame, additions: Iterable[pl.DataFrame], bound: Bound) -> pl.DataFrame:
    frames = [frame for frame in additions if frame.height]
    if not frames:
        return table
    keys = bound.keys
    rows = merge_rows(pl.concat([table, *frames], how="diagonal_relaxed"), keys)
    if rows.height <= min(bound.rows_per_job, bound.named_rows, bound.other_rows):
        return rows

    named = pl.col(bound.names[0]).is_not_null()
    rows = rows.sort([FIRST, *keys])
    fits_job = named & (named.cum_sum().over(bound.scope) <= bound.rows_per_job)
    fits = fits_job & (fits_job.cum_sum() <= bound.named_rows)
    rows = _blank(rows, named & ~fits, bound.names, keys)

    other = ~named & pl.col(JOB).is_not_null()
    return _blank(rows, other & (other.cum_sum() > bound.other_rows), bound.scope, keys)


def _blank(
    rows: pl.DataFrame, where: pl.Expr, blanked: Sequence[str], keys: list[str]
) -> pl.DataFrame:
    mask = rows.select(where).to_series()
    if not mask.any():
        return rows
    rows = rows.with_columns(pl.when(~mask).then(pl.col(name)).alias(name) for name in blanked)
    return merge_rows(rows, keys).sort([FIRST, *keys])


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

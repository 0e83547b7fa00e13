"""Tables of totals that stay within a bound.

Rows keep their names in the order in which they first appeared. Later ones add up in a row of
their job whose names are null, and when there is no room for even that, in a row whose job is
null too. The outcome depends on the order of the records alone, not on how they were batched.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from finitewatch.stages.merging import grouped, merge_at, merge_rows, places_in
from finitewatch.stages.names import FIRST, JOB
from finitewatch.stages.text import detached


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


def add_rows(table: pl.DataFrame, additions: Iterable[pl.DataFrame], bound: Bound) -> pl.DataFrame:
    """`table` is within its bound, and its records came before those of `additions`.

    Most rows have a place in it already. Only a new name needs the whole table looked at.
    """
    frames = [frame for frame in additions if frame.height]
    if not frames:
        return table
    rows, keys = pl.concat(frames, how="diagonal_relaxed"), bound.keys
    if table.height:
        places = _places(table, rows, bound)
        is_placed = places.is_not_null()
        if is_placed.all():
            return merge_at(table, places, rows.drop(keys))
        if is_placed.any():
            table = merge_at(table, places.drop_nulls(), rows.drop(keys).filter(is_placed))
            rows = rows.filter(~is_placed)
    joined = pl.concat([table, merge_rows(rows, keys)], how="diagonal_relaxed", rechunk=True)
    return detached(within(joined, bound))


def _places(table: pl.DataFrame, rows: pl.DataFrame, bound: Bound) -> pl.Series:
    """Each row's own place, or if its job can take no more names, that of the job's others."""
    places = places_in(table, rows, bound.keys)
    if not places.has_nulls() or table.height < min(bound.rows_per_job, bound.named_rows):
        return places
    name, keys = bound.names[0], [*bound.scope, *bound.kept]
    others = table[bound.keys].with_row_index().filter(table[name].is_null())
    if table.height - others.height < bound.named_rows:
        full = grouped(table, bound.scope, pl.col(name).count())
        full = full.filter(full[name] >= bound.rows_per_job)
        others = others.filter(places_in(full, others, bound.scope).is_not_null())
    if others.is_empty():
        return places
    return places.zip_with(places.is_not_null(), others["index"][places_in(others, rows, keys)])


def within(rows: pl.DataFrame, bound: Bound) -> pl.DataFrame:
    """No two of `rows` have the same keys."""
    keys = bound.keys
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

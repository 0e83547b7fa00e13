"""Tables of totals that stay within a bound.

Rows keep their names in the order in which they first appeared. Later ones add up in a row of
their job whose names are null, and when there is no room for even that, in a row whose job is
null too. The outcome depends on the order of the records alone, not on how they were batched.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from finitewatch.stages.column_names import FIRST, JOB
from finitewatch.stages.text import with_copied_text
from finitewatch.stages.totals.grouping import Grouping, Indices
from finitewatch.stages.totals.merging import merge_at, merge_rows, sums_of


@dataclass(frozen=True, slots=True)
class TableLimit:
    names: tuple[str, ...]  # the keys that turn null when there is no room
    rows_per_job: int
    named_rows: int
    other_rows: int
    kept: tuple[str, ...] = ()  # keys with few values, which stay
    scope: tuple[str, ...] = (JOB,)

    @property
    def keys(self) -> list[str]:
        return [*self.scope, *self.names, *self.kept]


class TotalsMerger:
    """Adds rows to one table, and remembers where its keys are for as long as they stay."""

    def __init__(self, keys: Sequence[str], bound: TableLimit | None = None) -> None:
        self._keys, self._bound = list(keys), bound
        self._known: tuple[pl.DataFrame, _Places] | None = None

    def add(self, table: pl.DataFrame, additions: Iterable[pl.DataFrame]) -> pl.DataFrame:
        """`table` is within its bound, and its records came before those of `additions`.

        Most rows have a place in it already. Only a new name needs the whole table looked at.
        """
        frames = [frame for frame in additions if frame.height]
        if not frames:
            return table
        rows = pl.concat(frames, how="diagonal_relaxed")
        known, self._known = self._known, None
        if table.height:
            places = known[1] if known and known[0] is table else self._places_in(table)
            found = places.of(rows)
            is_placed = found >= 0
            if is_placed.all():
                self._known = merge_at(table, found, sums_of(rows, self._keys)), places
                return self._known[0]
            if is_placed.any():
                table = merge_at(
                    table, found[is_placed], sums_of(rows.filter(is_placed), self._keys)
                )
                rows = rows.filter(~is_placed)
        new = merge_rows(rows, self._keys)
        table = pl.concat([table, new], how="diagonal_relaxed", rechunk=True)
        return with_copied_text(limit_rows(table, self._bound) if self._bound else table)

    def _places_in(self, table: pl.DataFrame) -> "_Places":
        return _Places(table[self._keys], self._bound)


class _Places:
    def __init__(self, keys: pl.DataFrame, bound: TableLimit | None) -> None:
        self._keys, self._bound = keys, bound
        self._own = _finder(keys, np.arange(keys.height))

    def of(self, rows: pl.DataFrame) -> Indices:
        """Each row's own place, or if its job can take no more names, that of the job's others."""
        places = self._own(rows)
        if places.min() >= 0 or self._others is None:
            return places
        return np.where(places >= 0, places, self._others(rows))

    @cached_property
    def _others(self) -> Callable[[pl.DataFrame], Indices] | None:
        keys, bound = self._keys, self._bound
        if bound is None or keys.height < min(bound.rows_per_job, bound.named_rows):
            return None
        is_other = keys[bound.names[0]].is_null().to_numpy()
        if keys.height - is_other.sum() < bound.named_rows:
            jobs = Grouping.of(keys, bound.scope).numbers
            is_other = is_other & (np.bincount(jobs, ~is_other) >= bound.rows_per_job)[jobs]
        places = np.flatnonzero(is_other)
        return _finder(keys.drop(bound.names)[places], places) if len(places) else None


def _finder(keys: pl.DataFrame, places: Indices) -> Callable[[pl.DataFrame], Indices]:
    """For other rows, the place of the row with their keys, or -1."""
    groups = Grouping(keys, keys.height)
    by_group = np.append(groups.least(places), -1)
    return lambda rows: by_group[groups.find(rows)]


def limit_rows(rows: pl.DataFrame, bound: TableLimit) -> pl.DataFrame:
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

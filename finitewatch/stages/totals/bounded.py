"""Adds rows to a table of totals, and keeps the table within a limit on its rows.

The names that appear first get rows of their own. Once a job has no room for more, its new names
are added up in one row whose names are null. If the table has no room for that row either, they go
to a row whose job is null too. The result depends on the order of the records alone, and not on how
they were batched.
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
    kept: tuple[str, ...] = ()  # keys with few values, which never turn null
    scope: tuple[str, ...] = (JOB,)

    @property
    def keys(self) -> list[str]:
        return [*self.scope, *self.names, *self.kept]


class TotalsMerger:
    """Adds rows to one table. It caches the position of each key until the keys change."""

    def __init__(self, keys: Sequence[str], limit: TableLimit | None = None) -> None:
        self._keys, self._limit = list(keys), limit
        self._known: tuple[pl.DataFrame, _RowIndex] | None = None

    def add(self, table: pl.DataFrame, additions: Iterable[pl.DataFrame]) -> pl.DataFrame:
        """`table` must be within its limit, and its records older than those of `additions`.

        Most keys are in the table already. Only a new key makes this sort the whole table.
        """
        frames = [frame for frame in additions if frame.height]
        if not frames:
            return table
        rows = pl.concat(frames, how="diagonal_relaxed")
        known, self._known = self._known, None
        if table.height:
            places = known[1] if known and known[0] is table else self._index_of(table)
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
        return with_copied_text(limit_rows(table, self._limit) if self._limit else table)

    def _index_of(self, table: pl.DataFrame) -> "_RowIndex":
        return _RowIndex(table[self._keys], self._limit)


class _RowIndex:
    def __init__(self, keys: pl.DataFrame, limit: TableLimit | None) -> None:
        self._keys, self._limit = keys, limit
        self._own = _finder(keys, np.arange(keys.height))

    def of(self, rows: pl.DataFrame) -> Indices:
        """The index of the row to add each to: its own, its full job's null row, or else -1."""
        places = self._own(rows)
        if places.min() >= 0 or self._others is None:
            return places
        return np.where(places >= 0, places, self._others(rows))

    @cached_property
    def _others(self) -> Callable[[pl.DataFrame], Indices] | None:
        keys, limit = self._keys, self._limit
        if limit is None or keys.height < min(limit.rows_per_job, limit.named_rows):
            return None
        is_other = keys[limit.names[0]].is_null().to_numpy()
        if keys.height - is_other.sum() < limit.named_rows:
            jobs = Grouping.of(keys, limit.scope).numbers
            is_other = is_other & (np.bincount(jobs, ~is_other) >= limit.rows_per_job)[jobs]
        places = np.flatnonzero(is_other)
        return _finder(keys.drop(limit.names)[places], places) if len(places) else None


def _finder(keys: pl.DataFrame, places: Indices) -> Callable[[pl.DataFrame], Indices]:
    """Returns a function that looks up rows by their keys, and gives -1 for unknown keys."""
    groups = Grouping(keys, keys.height)
    by_group = np.append(groups.least(places), -1)
    return lambda rows: by_group[groups.find(rows)]


def limit_rows(rows: pl.DataFrame, limit: TableLimit) -> pl.DataFrame:
    """Merges the rows that are over the limit. Each row of `rows` must have different keys."""
    keys = limit.keys
    if rows.height <= min(limit.rows_per_job, limit.named_rows, limit.other_rows):
        return rows

    named = pl.col(limit.names[0]).is_not_null()
    rows = rows.sort([FIRST, *keys])
    fits_job = named & (named.cum_sum().over(limit.scope) <= limit.rows_per_job)
    fits = fits_job & (fits_job.cum_sum() <= limit.named_rows)
    rows = _set_null(rows, named & ~fits, limit.names, keys)

    other = ~named & pl.col(JOB).is_not_null()
    return _set_null(rows, other & (other.cum_sum() > limit.other_rows), limit.scope, keys)


def _set_null(
    rows: pl.DataFrame, where: pl.Expr, nulled: Sequence[str], keys: list[str]
) -> pl.DataFrame:
    mask = rows.select(where).to_series()
    if not mask.any():
        return rows
    rows = rows.with_columns(pl.when(~mask).then(pl.col(name)).alias(name) for name in nulled)
    return merge_rows(rows, keys).sort([FIRST, *keys])

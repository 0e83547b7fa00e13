"""Adds filtered records to sums, in place. The results merge with any other sums.

Of each quantity `q` there is `n:q` and `sum:q` over its finite values, and `nan:q`, `posinf:q`,
`neginf:q` and `out_of_range:q` for those left out. What remains of `launches` was absent. A record
with a count of launches is summed as that many equal records.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from finitewatch.protocol.kernel_records import DEVIATION, DURATION, LAUNCHES
from finitewatch.stages.column_names import FIRST, JOB, NODE, RECORD, TRAITS
from finitewatch.stages.kernels.filter import Filtered, Nulled, Numbers, values_of
from finitewatch.stages.kernels.plan import Plan
from finitewatch.stages.totals.grouping import Indices
from finitewatch.stages.totals.merging import or_at

_EXTREMES = (("MIN", "min", np.minimum, np.inf), ("MAX", "max", np.maximum, -np.inf))
_NO_ROWS = np.zeros(0, np.intp)


class Aggregator:
    """The caller numbers the groups. A group must keep its number from one `add` to the next."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._groups = self._capacity = 0
        # Each array has one more place than its capacity. Nulls are added there, which is cheaper
        # than copying the other values. With each goes the value that a new group starts at.
        self._arrays: dict[str, tuple[Numbers, Any]] = {}
        self._verdicts: set[str] = set()

    @property
    def cells(self) -> int:
        return self._capacity * len(self._arrays)

    def add(self, filtered: Filtered, numbers: Indices, groups: int) -> None:
        clean = filtered.clean.to_dict()
        self._make_room(groups)
        numbers = numbers.copy()
        weights = None
        if LAUNCHES in clean:
            weights = clean[LAUNCHES].fill_null(1).cast(pl.Int64).to_numpy()
        np.minimum.at(self._array(FIRST, np.iinfo(np.int64).max), numbers, clean[RECORD].to_numpy())
        or_at(self._array(TRAITS), numbers, clean[TRAITS].to_numpy())
        with np.errstate(all="ignore"):
            for name, functions in self._plan.aggregated.items():
                self._add_column(
                    clean[name], filtered.nulled.get(name), functions, numbers, weights
                )
            if weights is not None and DEVIATION in clean and DURATION in self._plan.aggregated:
                within = clean[DEVIATION].cast(pl.Float64).fill_null(0).to_numpy() ** 2
                np.add.at(self._array(f"m2:{DURATION}", 0.0), numbers, within * (weights - 1))
        self._count("launches", numbers, weights, slice(None))
        for cells in filtered.invalid:
            if cells.column in self._plan.aggregated:
                self._verdicts.add(name := f"{cells.kind}:{cells.column}")
                self._count(name, numbers, weights, cells.rows)

    def columns(self) -> Iterator[pl.Series]:
        """A row for each group. The series share the arrays, so add nothing afterwards."""
        arrays = {name: array[: self._groups] for name, (array, _) in self._arrays.items()}
        yield from (pl.Series(name, arrays[name]) for name in (FIRST, "launches", TRAITS))
        for name in self._plan.aggregated:
            counts = arrays["launches"] - arrays.get(f"nulls:{name}", 0)
            yield pl.Series(f"n:{name}", counts)
            yield pl.Series(f"sum:{name}", arrays[f"sum:{name}"])
            for statistic in (f"{each}:{name}" for each in ("m2", "min", "max")):
                if (found := arrays.get(statistic)) is not None:
                    known = found if counts.all() else pa.array(found, mask=counts == 0)
                    yield pl.Series(statistic, known)
        yield from (pl.Series(name, arrays[name]) for name in sorted(self._verdicts))

    def _make_room(self, groups: int) -> None:
        before, self._groups = self._groups, groups
        if groups > self._capacity:
            self._capacity = groups + groups // 8
            for name, (old, start) in self._arrays.items():
                self._arrays[name] = (new := np.full(self._capacity + 1, start)), start
                new[:before] = old[:before]

    def _array(self, name: str, start: float = 0) -> Numbers:
        if name not in self._arrays:
            self._arrays[name] = np.full(self._capacity + 1, start), start
        return self._arrays[name][0]

    def _count(
        self, name: str, numbers: Indices, weights: Indices | None, rows: Indices | slice
    ) -> None:
        np.add.at(self._array(name), numbers[rows], 1 if weights is None else weights[rows])

    def _add_column(
        self,
        column: pl.Series,
        nulled: Nulled | None,
        functions: Collection[str],
        numbers: Indices,
        weights: Indices | None,
    ) -> None:
        """Changes `numbers`, and changes them back."""
        if nulled and not nulled.had_nulls:
            values, nulls = nulled.values, nulled.rows
        else:
            values, is_present = values_of(column)
            nulls = _NO_ROWS if is_present is None else np.flatnonzero(~is_present)
        name, values = column.name, values.astype(np.float64, copy=False)
        groups_of_nulls, numbers[nulls] = numbers[nulls], self._capacity
        if "STD" in functions:
            self._add_with_deviations(name, values, numbers, weights)
        else:
            np.add.at(self._array(f"sum:{name}", 0.0), numbers, _weighted(values, weights))
        for function, statistic, extreme, start in _EXTREMES:
            if function in functions:
                extreme.at(self._array(f"{statistic}:{name}", start), numbers, values)
        if len(nulls):
            numbers[nulls] = groups_of_nulls
            self._count(f"nulls:{name}", numbers, weights, nulls)

    def _add_with_deviations(
        self, name: str, values: Numbers, places: Indices, weights: Indices | None
    ) -> None:
        """Chan's parallel variance. Call this before the records' launches are counted."""
        total, squares = self._array(f"sum:{name}", 0.0), self._array(f"m2:{name}", 0.0)
        old = self._array("launches") - self._array(f"nulls:{name}")
        new = np.bincount(places, weights, len(total))
        sums, own = _sums_and_squares(values, places, weights, new)
        between = (sums / new - total / old) ** 2 * (old * (new / (old + new)))
        squares += np.where(new > 0, own + np.where(old > 0, between, 0.0), 0.0)
        total += np.where(new > 0, sums, 0.0)


def _weighted(values: Numbers, weights: Indices | None) -> Numbers:
    return values if weights is None else values * weights


def _sums_and_squares(
    values: Numbers, numbers: Indices, weights: Indices | None, counts: Numbers
) -> tuple[Numbers, Numbers]:
    """Shifts each group by one of its values, so that rounding does not look like variance."""
    groups, origins = len(counts), np.zeros(len(counts))
    origins[numbers] = values
    offsets = values - origins[numbers]
    rests = np.bincount(numbers, _weighted(offsets, weights), groups)
    deviations = (offsets - (rests / counts)[numbers]) ** 2
    squares = np.bincount(numbers, _weighted(deviations, weights), groups)
    sums = origins * counts + rests
    if not (is_finite := np.isfinite(sums)).all():  # an offset can overflow where a sum does not
        sums = np.where(is_finite, sums, np.bincount(numbers, _weighted(values, weights), groups))
    return sums, squares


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

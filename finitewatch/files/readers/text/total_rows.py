"""Leaves out a row that a person has added to a table to sum or average its columns.

A kernel may be named `sum` too, so such a row must also hold the right numbers.
"""

import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from finitewatch.files.readers.capture import ReadContext
from finitewatch.protocol.kernel_records import KERNEL

_TOTAL = re.compile(
    r"(.+ )?(sub)?totals?( \w+)?:?"
    r"|(sum|all|overall|gesamt\w*|summe|somme|totale|suma|合计|总计|合計):?",
    re.I,
)
_MEAN = re.compile(r"(Average|AVERAGE|Avg|AVG|Mean|MEAN):?")
_ROUNDING = 0.005
_MAX_ROWS, _MAX_COLUMNS = 1000, 32  # that are looked at in one table


class TotalRows:
    def __init__(self, path: Path, context: ReadContext) -> None:
        self._path, self._context = path, context
        self._earlier: Counter[str] = Counter()  # the sums and the count of the earlier tables

    def without(self, table: pa.Table) -> pa.Table:
        names = pl.Series(table[KERNEL])
        suspects = [n for n in names.unique() if _TOTAL.fullmatch(n) or _MEAN.fullmatch(n)]
        summed = [each.name for each in table.schema if _is_number(each.type)][-_MAX_COLUMNS:]
        numbers = pl.DataFrame(table.select(summed)).cast(pl.Float64)
        is_suspect = names.is_in(pl.Series(suspects, dtype=pl.String).implode())
        whole = self._earlier
        whole.update(_sums(numbers.filter(~is_suspect) if suspects and summed else numbers))
        left_out, start = [], 0
        for row in is_suspect.arg_true()[:_MAX_ROWS]:
            name, values = names[row], numbers.row(row, named=True) if numbers.width else {}
            section, start = _sums(numbers[start:row]), row + 1
            # One launch of a kernel named `sum` may well equal the launch before it.
            least_rows = 2 if name.islower() else 1
            if any(
                sums[""] >= least_rows and _fits(name, values, sums) for sums in (whole, section)
            ):
                left_out.append(row)
                self._context.remark(
                    f"{self._path}: the row {name!r:.60} sums up others, and is left out"
                )
            elif "total" in name.lower():
                self._context.remark(
                    f"{self._path}: the row {name!r:.60} is not the sum of the others, so it "
                    "counts as a kernel"
                )
        return table.take(np.delete(np.arange(table.num_rows), left_out)) if left_out else table


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _sums(numbers: pl.DataFrame) -> Counter[str]:
    """With the number of rows under the empty name."""
    sums = numbers.sum().row(0, named=True) if numbers.width else {}
    return Counter(sums | {"": numbers.height})


def _fits(name: str, values: dict[str, float | None], sums: Counter[str]) -> bool:
    is_mean = _MEAN.fullmatch(name) is not None
    fits = [
        math.isclose(value, sums[column] / (sums[""] if is_mean else 1), rel_tol=_ROUNDING)
        for column, value in values.items()
        if value
    ]
    if is_mean or name.islower():
        return bool(fits) and all(fits)
    return 2 * sum(fits) >= max(1, len(fits))  # some columns cannot be summed, such as a maximum

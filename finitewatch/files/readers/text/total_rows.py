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

_TOTAL = re.compile(r"(.+ )?(sub)?totals?( \w+)?:?", re.I)
# A kernel could well have one of these names, so they need more proof.
_SUM = re.compile(r"(sum|all|overall|gesamt\w*|summe|somme|totale|suma|合计|总计|合計):?", re.I)
_MEAN = re.compile(r"(average|avg|mean):?", re.I)
_OTHER = re.compile(r"(median|min|max|minimum|maximum|std|stdev):?", re.I)
_ROUNDING = 0.03
_MAX_ROWS, _MAX_COLUMNS = 1000, 32  # that are looked at in one table


class TotalRows:
    def __init__(self, path: Path, context: ReadContext) -> None:
        self._path, self._context = path, context
        self._earlier: Counter[str] = Counter()  # the sums and the count of the earlier tables

    def without(self, table: pa.Table) -> pa.Table:
        names = pl.Series(table[KERNEL])
        kinds = (_TOTAL, _SUM, _MEAN, _OTHER)
        suspects = [name for name in names.unique() if any(k.fullmatch(name) for k in kinds)]
        repeated = {name for name in suspects if (names == name).sum() > 1}
        suspects = [name for name in suspects if name not in repeated or _TOTAL.fullmatch(name)]
        summed = [each.name for each in table.schema if _is_number(each.type)][-_MAX_COLUMNS:]
        numbers = pl.DataFrame(table.select(summed)).cast(pl.Float64)
        is_suspect = names.is_in(pl.Series(suspects, dtype=pl.String).implode())
        whole = self._earlier
        whole.update(_sums(numbers.filter(~is_suspect) if suspects and summed else numbers))
        left_out, start = [], 0
        for row in is_suspect.arg_true()[:_MAX_ROWS]:
            name, values = names[row], numbers.row(row, named=True) if numbers.width else {}
            section, start = _sums(numbers[start:row]), row + 1
            if _fits(name, values, whole) or _fits(name, values, section):
                left_out.append(row)
                self._context.remark(
                    f"{self._path}: the row {name!r:.60} sums up others, and is left out"
                )
            elif _TOTAL.fullmatch(name) or not 0 < row < len(names) - len(suspects):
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
    rows = sums[""] if _MEAN.fullmatch(name) else 1
    fits = [
        math.isclose(value, sums[column] / max(1, rows), rel_tol=_ROUNDING)
        for column, value in values.items()
        if value
    ]
    if _TOTAL.fullmatch(name):
        return 2 * sum(fits) >= max(1, len(fits))  # some columns are no sums, such as a maximum
    return sums[""] > 1 and bool(fits) and all(fits) and not _OTHER.fullmatch(name)

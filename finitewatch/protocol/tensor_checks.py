"""Whether a valid Arrow table holds tensor records. Unknown columns are for later versions."""

import math

import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.protocol import tensor_records as records
from finitewatch.protocol.batches import is_text
from finitewatch.protocol.messages import Reason, RefusedError

_ENDS = dict.fromkeys(records.COUNTS, records.MAX_COUNT + 1) | dict.fromkeys(
    records.NUMBERS, math.inf
)


def is_usual(schema: pa.Schema) -> bool:
    """Only known columns, each of the very type that our client sends."""
    return "record" in schema.names and all(
        field.name in records.TYPES and field.type == records.TYPES[field.name] for field in schema
    )


def is_plainly_good(table: pa.Table) -> bool:
    """A quick look at a few rows of a usual schema. It passes nothing that others would refuse."""
    return table.num_rows <= records.FEW_ROWS and all(map(_is_good, records.rows_of(table)))


def _is_good(row: records.Row) -> bool:
    for name, value in row.items():
        if value is None:
            continue
        if name in _ENDS:
            is_good = 0 <= value < _ENDS[name]
        elif name in records.ALLOWED_TEXT:
            is_good = value in records.ALLOWED_TEXT[name]
        else:
            is_good = len(value) <= records.MAX_TEXT_CHARS
        if not is_good:
            return False
    return None not in map(row.get, ("record", *records.REQUIRED.get(row["record"], ())))


def check_tensor_records(table: pa.Table) -> None:
    names = table.column_names
    if "record" not in names or table["record"].null_count:
        raise RefusedError(Reason.BAD_COLUMN, "every tensor record needs a value in `record`")
    for name, column in zip(names, table.columns, strict=True):
        if name in records.TYPES and (fault := _fault(name, column)):
            raise RefusedError(Reason.BAD_COLUMN, f"column {name!r} {fault}")
    for record, required in records.REQUIRED.items():
        for name in required:
            if name in names and not table[name].null_count:
                continue
            lacking = table["record"]
            if name in names:
                lacking = lacking.filter(table[name].is_null())
            if len(lacking) and record in pc.unique(lacking).to_pylist():
                raise RefusedError(Reason.BAD_COLUMN, f"a {record} record needs `{name}`")


def _fault(name: str, column: pa.ChunkedArray) -> str:
    dtype = column.type
    if pa.types.is_null(dtype):
        return ""
    if name in records.TEXT:
        if not is_text(dtype):
            return f"must be utf8 or large_utf8, not {dtype!s:.80}"
        if (pc.max(pc.utf8_length(column)).as_py() or 0) > records.MAX_TEXT_CHARS:
            return f"holds text of more than {records.MAX_TEXT_CHARS} characters"
        allowed = records.ALLOWED_TEXT.get(name)
        if allowed and set(pc.unique(column)[:8].to_pylist()) - {None, *allowed}:
            return f"takes only {', '.join(allowed)}"
        return ""
    if dtype != records.TYPES[name]:
        return f"must be {'int64' if name in records.COUNTS else 'float64'}, not {dtype!s:.80}"
    if name in records.NUMBERS and pc.all(pc.is_finite(column)).as_py() is False:
        return "must be finite"
    low, high = (end or 0 for end in pc.min_max(column).as_py().values())
    if low < 0 or (name in records.COUNTS and high > records.MAX_COUNT):
        return "may not be negative" if low < 0 else "must be below 2**48"
    return ""

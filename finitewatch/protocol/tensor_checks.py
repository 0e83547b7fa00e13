"""Checks that a valid Arrow table holds tensor records.

Unknown columns are allowed, so that a later client can talk to this daemon.
"""

import math
from collections import Counter
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.protocol import tensor_records as records
from finitewatch.protocol.batches import is_text
from finitewatch.protocol.column_checks import CheckValues, check_text_sizes
from finitewatch.protocol.limits import MAX_KERNEL_BYTES
from finitewatch.protocol.refusals import Reason, RefusedError

_UPPER_BOUNDS: dict[str, float] = dict.fromkeys(records.COUNTS, records.MAX_COUNT + 1)
_UPPER_BOUNDS |= dict.fromkeys(records.NUMBERS, math.inf)


def check_schema(schema: pa.Schema) -> CheckValues:
    names = Counter(schema.names)
    for field in schema:
        dtype = field.type
        is_flat = is_text(dtype) or pa.types.is_primitive(dtype) or pa.types.is_null(dtype)
        if not is_flat or names[field.name] > 1:
            raise RefusedError(
                Reason.BAD_COLUMN,
                f"column {field.name!r:.80} must occur once and hold plain text or numbers",
            )
    is_standard = "record" in names and all(
        field.name in records.TYPES and field.type == records.TYPES[field.name] for field in schema
    )
    text_columns = [field.name for field in schema if is_text(field.type)]
    return partial(_check_values, is_standard, text_columns)


def _check_values(
    is_standard: bool, text_columns: list[str], table: pa.Table, stream_bytes: int
) -> None:
    """Most batches are a few rows in the client's own types. A loop accepts those faster."""
    is_small = stream_bytes <= MAX_KERNEL_BYTES and table.num_rows <= records.FEW_ROWS
    if not (is_standard and is_small and all(map(_is_good, records.rows_of(table)))):
        check_text_sizes(table, text_columns)
        check_tensor_records(table)


def _is_good(row: records.Row) -> bool:
    for name, value in row.items():
        if value is None:
            continue
        if name in _UPPER_BOUNDS:
            is_good = 0 <= (abs(value) if name in records.SIGNED else value) < _UPPER_BOUNDS[name]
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
        if name in records.TYPES and (problem := _column_problem(name, column)):
            raise RefusedError(Reason.BAD_COLUMN, f"column {name!r} {problem}")
    for record, required in records.REQUIRED.items():
        for name in required:
            if name in names and not table[name].null_count:
                continue
            lacking = table["record"]
            if name in names:
                lacking = lacking.filter(table[name].is_null())
            if len(lacking) and record in pc.unique(lacking).to_pylist():
                raise RefusedError(Reason.BAD_COLUMN, f"a {record} record needs `{name}`")


def _column_problem(name: str, column: pa.ChunkedArray) -> str:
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
    if name in records.SIGNED:
        return ""
    low, high = (end or 0 for end in pc.min_max(column).as_py().values())
    if low < 0 or (name in records.COUNTS and high > records.MAX_COUNT):
        return "may not be negative" if low < 0 else "must be below 2**48"
    return ""

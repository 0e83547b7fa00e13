"""JSON Lines with our own column names, or one JSON list of such records."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from finitewatch.files.readers.capture import Capture, Machine, ReadContext
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.files import Head
from finitewatch.files.readers.generic.own_columns import OwnColumns
from finitewatch.files.readers.text.json_stream import JsonStream

_RECORDS_PER_TABLE = 20_000
_START = re.compile(r'\s*\[?\s*\{([^\n]*|[^{}]*)"kernel"\s*:', re.IGNORECASE)


def recognises(head: Head) -> bool:
    return _START.match(head.text) is not None


def read(path: Path, context: ReadContext) -> Capture:
    return Capture(Machine(), _tables(path, context))


def _tables(path: Path, context: ReadContext) -> Iterator[pa.Table]:
    own, records = OwnColumns(path, context), _records(JsonStream(path, context.progress))
    while batch := list(islice(records, _RECORDS_PER_TABLE)):
        lines, rows = zip(*batch, strict=True)
        keys = list(dict.fromkeys(key for row in rows for key in row))
        columns = [
            _column(name, [row.get(keys[index]) for row in rows])
            for index, name in own.column_names(keys, lines[0]).items()
        ]
        yield own.records(pl.DataFrame(columns), partial(_location, path, lines))


def _location(path: Path, lines: Sequence[int], row: int) -> str:
    return f"{path}:{lines[row]}"


def _records(stream: JsonStream) -> Iterator[tuple[int, dict[str, Any]]]:
    while start := stream.peek():
        for _ in stream.elements() if start == "[" else [None]:
            line, record = stream.line, stream.value()
            if not isinstance(record, dict):
                raise ReadError(f"{stream.path}:{line}: expected a record, not {record!r:.60}")
            if isinstance(record.get("kernel"), list | dict):
                raise ReadError(
                    f"{stream.path}:{line}: expected a record for each launch, not columns"
                )
            yield line, record


def _column(name: str, values: list[Any]) -> pl.Series:
    try:
        if not any(isinstance(value, dict | list) for value in values):
            return pl.Series(name, pa.array(values))
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    return pl.Series(name, list(map(_as_text, values)), pl.String)


def _as_text(value: Any) -> str | None:
    """For a column with words such as "NaN". An exponent makes the decimal point unambiguous."""
    if isinstance(value, float):
        return f"{value:.17e}"
    if isinstance(value, bool):
        return str(int(value))
    return None if value is None else str(value).encode(errors="replace").decode()

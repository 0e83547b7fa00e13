"""Parquet, and Arrow's file and stream formats, with our own column names."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.files.readers.capture import Capture, Machine, ReadContext
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.files import GZIP, Head, blocks
from finitewatch.files.readers.generic.own_columns import OwnColumns

_PARQUET, _FILE, _STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_CELLS_PER_TABLE = 1 << 23


def recognises(head: Head) -> bool:
    return head.bytes.startswith((_PARQUET, _FILE, _STREAM))


def read(path: Path, context: ReadContext) -> Capture:
    return Capture(Machine(), _tables(path, context))


def _tables(path: Path, context: ReadContext) -> Iterator[pa.Table]:
    own, rows, reported = OwnColumns(path, context), 0, 0
    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            progress = context.progress
            if file.read(2) == GZIP:  # these formats are read from their end
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(blocks(path, progress))
                progress = None
            for batch in _batches(file):
                batch.validate(full=True)
                names = own.column_names(batch.schema.names)
                table = pa.table(
                    [_flat(batch.column(index)) for index in names], list(names.values())
                )
                if batch.num_rows:
                    yield own.records(pl.DataFrame(table), partial(_location, path, rows))
                rows += batch.num_rows
                if progress and file.tell() > reported:
                    progress(file.tell() - reported)
                    reported = file.tell()
    except (pa.ArrowException, OSError, UnicodeError, pl.exceptions.PolarsError) as error:
        cause = f"the file is damaged or cut short: {error!s:.200}"
        raise ReadError(f"{_location(path, rows, 0)}: {cause}") from None
    if not rows:
        raise ReadError(f"{path}: the file has no row")


def _flat(column: pa.Array) -> pa.Array:
    """Replaces the encodings and nested types that Polars cannot import."""
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    if pa.types.is_decimal(column.type):
        return column.cast(pa.float64())
    is_foreign = pa.types.is_nested(column.type) or pa.types.is_interval(column.type)
    return pa.nulls(len(column), pa.list_(pa.int8())) if is_foreign else column


def _location(path: Path, before: int, row: int) -> str:
    return f"{path}, row {before + row + 1}"


def _batches(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    file.seek(0)
    start = file.read(len(_FILE))
    file.seek(0)
    if start.startswith(_PARQUET):
        from pyarrow import parquet

        reader = parquet.ParquetFile(file)
        yield from reader.iter_batches(_CELLS_PER_TABLE // max(8, len(reader.schema_arrow)))
        return
    if start == _FILE:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(file)
    for batch in batches:
        step = _CELLS_PER_TABLE // max(8, batch.num_columns)
        yield from (batch.slice(row, step) for row in range(0, batch.num_rows, step))

"""CSV with our own column names."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa

from finitewatch.files.readers.capture import Capture, Machine, ReadContext
from finitewatch.files.readers.files import Head
from finitewatch.files.readers.generic.own_columns import OwnColumns
from finitewatch.files.readers.text.csv_file import Chunk, CsvFile
from finitewatch.protocol.kernel_records import KERNEL, TEXT_COLUMNS


def recognises(head: Head) -> bool:
    return head.header(KERNEL) is not None


def read(path: Path, context: ReadContext) -> Capture:
    return Capture(Machine(), _tables(path, context))


def _tables(path: Path, context: ReadContext) -> Iterator[pa.Table]:
    file, own = CsvFile(path, (KERNEL,), context, TEXT_COLUMNS), OwnColumns(path, context)
    names = own.column_names(file.header.cells, file.header.line)
    for chunk in file.chunks():
        table = {name: chunk.text(i) for i, name in names.items() if name in TEXT_COLUMNS}
        counters = {
            index: name
            for index, name in names.items()
            if name not in table
            and not own.is_left_out(name, partial(file.holds_only_words, chunk, index))
        }
        table |= zip(counters.values(), file.numbers(chunk, list(counters)), strict=True)
        yield own.records(pl.DataFrame(pa.table(table)), partial(_location, path, chunk))


def _location(path: Path, chunk: Chunk, row: int) -> str:
    return f"{path}:{chunk.lines[row]}"

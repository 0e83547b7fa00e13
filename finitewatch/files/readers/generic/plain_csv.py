"""CSV with our own column names."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa

from finitewatch.files.readers.capture import Capture, Machine, ReadContext
from finitewatch.files.readers.files import Head, Header
from finitewatch.files.readers.generic.own_columns import OwnColumns
from finitewatch.files.readers.text.csv_file import CsvFile
from finitewatch.files.readers.text.headings import KERNEL_HEADINGS
from finitewatch.protocol.kernel_records import KERNEL, TEXT_COLUMNS


def recognises(head: Head) -> bool:
    return head.header(KERNEL) is not None


def read(path: Path, context: ReadContext) -> Capture:
    return Capture(Machine(), plain_tables(path, Head(path).header(KERNEL), context))


def plain_tables(path: Path, header: Header | None, context: ReadContext) -> Iterator[pa.Table]:
    file = CsvFile(path, KERNEL_HEADINGS, context, TEXT_COLUMNS, header=header)
    own = OwnColumns(path, context)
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
        yield own.records(pl.DataFrame(pa.table(table)), partial(file.location, chunk))

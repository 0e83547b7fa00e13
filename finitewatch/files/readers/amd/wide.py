"""A table with a row per dispatch and a column per counter."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.files.readers.amd.names import END, KERNEL_NAMES, OF_DISPATCH, START, record_name
from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.counter_names import is_amd_counter, names_problem
from finitewatch.files.readers.text.csv_file import CsvFile
from finitewatch.protocol import kernel_records


def wide_tables(path: Path, context: ReadContext) -> Iterator[pa.Table]:
    file = CsvFile(path, KERNEL_NAMES, context)
    names = {i: name for i, cell in enumerate(file.header.cells) if (name := record_name(cell))}
    if problem := names_problem(names.values()):
        raise file.header_error(problem)
    if not {START, END} <= set(names.values()):
        context.remark(f"{path} has no timestamps, so its kernels have no durations")
    added = [i for i, n in names.items() if n.lower() not in OF_DISPATCH and not is_amd_counter(n)]
    for chunk in file.chunks():
        for index in added:
            if file.holds_only_words(chunk, index):
                context.remark(f"{path}: column {names.pop(index)} holds text, and is left out")
        added = []
        table = {kernel_records.KERNEL: file.names(chunk, file.key)}
        table |= zip(names.values(), file.numbers(chunk, list(names)), strict=True)
        if START in table and END in table:
            table[kernel_records.DURATION] = difference(table[END], table[START])
            table[kernel_records.TIME_SOURCE] = pa.repeat("device", len(chunk.lines))
        yield pa.table(table)


def difference(end: pa.ChunkedArray, start: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_integer(end.type) and pa.types.is_integer(start.type):
        # Timestamps pass 2**53, so subtract before casting to float. Wrapping keeps it exact.
        return pc.subtract(end.cast(pa.int64(), safe=False), start.cast(pa.int64(), safe=False))
    return pc.subtract(end.cast(pa.float64(), safe=False), start.cast(pa.float64(), safe=False))

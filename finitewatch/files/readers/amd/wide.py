"""A table with a row per dispatch and a column per counter."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.files.readers.amd.names import END, KERNEL_NAMES, OF_DISPATCH, START, record_name
from finitewatch.files.readers.amd.timestamps import durations
from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.counter_names import is_amd_counter, names_problem
from finitewatch.files.readers.text.csv_file import CsvFile
from finitewatch.files.readers.text.headings import Statistic, heading_of
from finitewatch.files.readers.text.total_rows import TotalRows
from finitewatch.protocol import kernel_records


def wide_tables(path: Path, context: ReadContext) -> Iterator[pa.Table]:
    file = CsvFile(path, KERNEL_NAMES, context)
    names = {i: name for i, cell in enumerate(file.header.cells) if (name := record_name(cell))}
    if problem := names_problem(names.values()):
        raise file.header_error(problem)
    has_timestamps = {START, END} <= set(names.values())
    timed = next(
        (
            (name, each.scale)
            for name in names.values()
            if (each := heading_of(name))
            and each[:2] == (kernel_records.DURATION, Statistic.NONE)
            and each.scale
        ),
        None,
    )
    if not (has_timestamps or timed):
        context.remark(f"{path} has no timestamps, so its kernels have no durations")
    added = [i for i, n in names.items() if n.lower() not in OF_DISPATCH and not is_amd_counter(n)]
    totals = TotalRows(path, context)
    for chunk in file.chunks():
        for index in added:
            if file.holds_only_words(chunk, index):
                context.remark(f"{path}: column {names.pop(index)} holds text, and is left out")
        added = []
        table = {kernel_records.KERNEL: file.names(chunk, file.key)}
        table |= zip(names.values(), file.numbers(chunk, list(names)), strict=True)
        if has_timestamps:
            table[kernel_records.DURATION] = durations(table[START], table[END], path, context)
        elif timed and timed[0] in table:
            table[kernel_records.DURATION] = pc.multiply(table[timed[0]], float(timed[1]))
        if kernel_records.DURATION in table:
            table[kernel_records.TIME_SOURCE] = pa.repeat("device", len(chunk.lines))
        yield totals.without(pa.table(table))

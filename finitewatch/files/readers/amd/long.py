"""A table with a row per dispatch and counter, turned into a row per dispatch and pass."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from finitewatch.files.readers.amd import names
from finitewatch.files.readers.amd.names import COUNTER, END, START, VALUE
from finitewatch.files.readers.amd.timestamps import durations
from finitewatch.files.readers.by_dispatch import distinct_rows
from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.counter_names import canonical, names_problem
from finitewatch.files.readers.files import Head
from finitewatch.files.readers.text.csv_file import Chunk, CsvFile
from finitewatch.protocol.kernel_records import DISPATCH, DURATION, KERNEL

PROCESS, AGENT, ROWS = "_process", "_agent", "_rows"
_TEXT = {PROCESS: "Process_Id", AGENT: "Agent_Id"}


def is_long(head: Head) -> bool:
    header = head.header(*names.KERNEL_NAMES)
    return header is not None and header.has(COUNTER)


def long_frames(path: Path, context: ReadContext) -> Iterator[pl.DataFrame]:
    file = CsvFile(path, names.KERNEL_NAMES, context, text=(COUNTER, *_TEXT.values()))
    for needed in (COUNTER, VALUE, DISPATCH):
        if not file.header.has(needed):
            raise file.header_error(f"there is no {needed} column; is the file cut short?")
    if not file.header.has(START, END):
        context.remark(f"{path} has no timestamps, so its kernels have no durations")
    last_dispatch = pl.DataFrame()
    for chunk in file.chunks():
        rows = pl.concat([last_dispatch, _rows(file, chunk, context)], how="diagonal_relaxed")
        # Nothing marks a dispatch's last row, so the next chunk may hold more of this one.
        identity = pl.struct(_identity(rows))
        is_last = rows.select(identity.eq_missing(identity.last())).to_series()
        last_dispatch = rows.filter(is_last)
        if not is_last.all():
            yield _pivot(file, rows.filter(~is_last), context)
    yield _pivot(file, last_dispatch, context)


def _identity(rows: pl.DataFrame) -> list[str]:
    return [name for name in (PROCESS, DISPATCH, KERNEL, START) if name in rows]


def _rows(file: CsvFile, chunk: Chunk, context: ReadContext) -> pl.DataFrame:
    header = file.header
    numeric = {
        index: name
        for index, cell in enumerate(header.cells)
        if (name := (names.OF_DISPATCH | {VALUE.lower(): VALUE}).get(cell.lower()))
    }
    table = {
        KERNEL: file.names(chunk, file.key),
        COUNTER: file.names(chunk, header.find(COUNTER) or 0),
    }
    table |= zip(numeric.values(), file.numbers(chunk, list(numeric)), strict=True)
    for name, spelling in _TEXT.items():
        if (index := header.find(spelling)) is not None:
            table[name] = chunk.text(index)
    if START in table and END in table:
        table[DURATION] = durations(table[START], table[END], file.path, context)
    # A kernel's name can have thousands of characters, and is on every row.
    return pl.DataFrame(pa.table(table)).cast({VALUE: pl.Float64, KERNEL: pl.Categorical})


def _pivot(file: CsvFile, rows: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    """Rows of one counter in one pass are its hardware instances, and add up."""
    firsts, dispatch = distinct_rows(rows.select(_identity(rows)))
    spellings = {each: canonical(each) for each in rows[COUNTER].unique(maintain_order=True)}
    counters = {name: index for index, name in enumerate(dict.fromkeys(spellings.values()))}
    described = rows.drop(COUNTER, VALUE)[firsts]
    if problem := names_problem([*counters, *(n for n in described.columns if n[0].isupper())]):
        raise file.header_error(problem)
    index_of = {spelling: counters[name] for spelling, name in spellings.items()}
    counter = rows[COUNTER].replace_strict(index_of, return_dtype=pl.Int64).to_numpy()
    given = rows[VALUE].is_not_null().to_numpy()
    cell, shape = (counter * len(firsts) + dispatch)[given], (len(counters), len(firsts))
    size = shape[0] * shape[1]
    sums = np.bincount(cell, rows[VALUE].to_numpy()[given], size).astype(float).reshape(shape)
    repeats = np.bincount(cell, minlength=size).reshape(shape)
    if AGENT in rows and repeats.max() > 1:  # rocprofv3 has added up the instances already
        context.remark(f"{file.path} repeats counters of a dispatch; they are added up")
    absent = repeats == 0
    values = [pl.Series(n, pa.array(sums[i], mask=absent[i])) for n, i in counters.items()]
    return described.hstack([pl.Series(ROWS, np.bincount(dispatch)), *values])

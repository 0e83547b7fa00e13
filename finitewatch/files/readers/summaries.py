"""A row per kernel with its launches and time: `nsys stats`, and rocprof's `--stats`.

Both write the same kind of table for calls on the host and for copies, which are no kernels.
"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa

from finitewatch.files.readers.capture import Capture, Machine, ReadContext
from finitewatch.files.readers.errors import UnknownFormatError
from finitewatch.files.readers.files import Head, Header, plain_name
from finitewatch.files.readers.generic.own_columns import OwnColumns
from finitewatch.files.readers.text.csv_file import CsvFile
from finitewatch.files.readers.text.headings import heading_of
from finitewatch.protocol.kernel_records import DURATION, KERNEL, LAUNCHES, TIME_SOURCE

_NAMES = ("Name", "Kernel Name", "Operation", "Range", "NVTX Range")
_OTHER_FILE = re.compile(r".*(api|hip|hsa|copy|domain|marker|roctx|allocation|memory)_stats\.csv")
_NO_KERNEL = re.compile(
    r"_*hip[A-Z]\w+|hsa_\w+|Copy(Host|Device)To\w+|MEMORY_(COPY|ALLOCATION)\w*|[A-Z]+_API"
    r"|KERNEL_DISPATCH|\[CUDA .*"
)


def recognises(head: Head) -> bool:
    headers = [header for header in head.headers(*_NAMES) if _is_summary(header)]
    if headers and _of_kernels(head) is None:
        raise UnknownFormatError(
            f"{head.path}:{headers[0].line}: this sums up calls on the host, ranges or copies, and "
            "no kernels. Name nsys's cuda_gpu_kern_sum, or rocprof's statistics of kernels."
        )
    return bool(headers)


def read(path: Path, context: ReadContext) -> Capture:
    return Capture(Machine(), _tables(path, context))


def _is_summary(header: Header) -> bool:
    of_nsys = header.find("Time (%)", "Time(%)") is not None and any(
        cell.lower().startswith("total time") for cell in header.cells
    )
    quantities = {each.quantity for each in map(heading_of, header.cells) if each}
    is_timed = of_nsys or header.has("Calls", "TotalDurationNs") or header.has("NVTX Range")
    return is_timed and quantities <= {DURATION, LAUNCHES}


def _of_kernels(head: Head) -> Header | None:
    for header in filter(_is_summary, head.headers(*_NAMES)):
        if header.has("Instances") and not header.has("Range"):
            return header
        if header.has("Calls") and not _OTHER_FILE.fullmatch(plain_name(head.path)):
            names = (
                line.split(header.delimiter)[0].strip('" ')
                for line in head.text.split("\n")[header.line :]
                if line.strip()
            )
            if not all(map(_NO_KERNEL.fullmatch, list(names) or [""])):
                return header
    return None


def _tables(path: Path, context: ReadContext) -> Iterator[pa.Table]:
    file = CsvFile(path, _NAMES, context, header=_of_kernels(Head(path)), among_others=True)
    # Older releases of nsys, and rocprofv3, leave out the unit.
    cells = [
        f"{cell} (ns)" if cell in ("Total Time", "StdDev") else cell for cell in file.header.cells
    ]
    headings = enumerate(map(heading_of, cells))
    used = [index for index, each in headings if each and each.quantity in (DURATION, LAUNCHES)]
    own = OwnColumns(path, context)
    names = own.column_names(["name", *(cells[index] for index in used)], file.header.line)
    kernels = 0
    for chunk in file.chunks():
        columns = [file.names(chunk, file.key), *file.numbers(chunk, used)]
        frame = pl.DataFrame(pa.table(columns, list(names.values())))
        others = list(filter(_NO_KERNEL.fullmatch, frame[KERNEL]))
        if (category := file.header.find("Category")) is not None:
            others += list(
                frame[KERNEL].filter(pl.Series(chunk.text(category)).str.contains("API|MEMORY"))
            )
        table = own.records(frame, partial(file.location, chunk))
        table = table.filter([name not in others for name in table[KERNEL].to_pylist()])
        kernels += table.num_rows
        yield table.append_column(TIME_SOURCE, pa.repeat("device", table.num_rows))
    if not kernels:
        raise file.header_error("there are copies or host calls, but no kernel")
    context.remark(f"{path} is a summary, so each launch has its kernel's mean time")

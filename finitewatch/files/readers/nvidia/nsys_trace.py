"""The report cuda_gpu_trace of `nsys stats`, as CSV: a row per kernel launch or copy."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import polars as pl

from finitewatch.files.readers.capture import Capture, Machine, ReadContext, to_tables
from finitewatch.files.readers.errors import UnknownFormatError
from finitewatch.files.readers.files import Head, Header
from finitewatch.files.readers.text.csv_file import CsvFile
from finitewatch.files.readers.text.headings import heading_of
from finitewatch.files.readers.text.total_rows import TotalRows
from finitewatch.protocol.kernel_records import DURATION, KERNEL, TIME_SOURCE
from finitewatch.protocol.limits import MAX_NAME_CHARS

_NAME, _DEVICE = "Name", "Device"
_GRID = re.compile(r"grd[ _-]?x", re.IGNORECASE)


def recognises(head: Head) -> bool:
    if _of_gpu(head):
        return True
    for header in head.headers(_NAME):
        if header.has("TID") and any(cell.startswith("Start (") for cell in header.cells):
            raise UnknownFormatError(
                f"{head.path}:{header.line}: this lists calls or ranges on the host, and no "
                "kernels. Name nsys's report cuda_gpu_trace."
            )
    return False


def read(path: Path, context: ReadContext) -> Capture:
    header = _of_gpu(Head(path))
    file = CsvFile(path, [_NAME], context, [_DEVICE], header=header, among_others=True)
    models: list[str] = []
    frames = _frames(file, models, context)
    if (first := next(frames, None)) is None:
        raise file.header_error("there are copies, but no kernel")
    return Capture(
        Machine(gpu_model=models[0] if len(models) == 1 else None),
        to_tables(chain([first], frames)),
    )


def _of_gpu(head: Head) -> Header | None:
    return next(
        (header for header in head.headers(_NAME) if any(map(_GRID.fullmatch, header.cells))), None
    )


def _frames(file: CsvFile, models: list[str], context: ReadContext) -> Iterator[pl.DataFrame]:
    """Adds the GPUs' models to `models`."""
    column, scale = _duration(file)
    device, totals = file.header.find(_DEVICE), TotalRows(file.path, context)
    for chunk in file.chunks():
        for name in () if device is None else filter(None, chunk.text(device).unique().to_pylist()):
            if (model := re.sub(r" \(\d+\)$", "", name)[:MAX_NAME_CHARS]) not in models:
                models.append(model)
        if len(models) > 1:
            context.remark(f"{file.path} has launches on different GPUs")
        durations = pl.Series(file.numbers(chunk, [column])[0]).cast(pl.Float64) * scale
        frame = pl.DataFrame({KERNEL: pl.Series(file.names(chunk, file.key)), DURATION: durations})
        frame = pl.DataFrame(totals.without(frame.to_arrow())).filter(
            ~pl.col(KERNEL).str.contains(r"^\[CUDA\s")
        )
        if frame.height:
            yield frame.with_columns(pl.lit("device").alias(TIME_SOURCE))


def _duration(file: CsvFile) -> tuple[int, int]:
    for index, cell in enumerate(file.header.cells):
        if (heading := heading_of(cell)) and heading.quantity == DURATION:
            if not heading.scale:
                raise file.header_error(f"column {cell} names no known unit of time")
            return index, heading.scale
    raise file.header_error("there is no Duration column")

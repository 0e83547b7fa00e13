"""Writes history's files, and decides which frames may share one."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Generic, TypeVar

import polars as pl
import pyarrow as pa
from pyarrow import parquet

from finitewatch.history.manifest import DataFile
from finitewatch.history.store import Store, new_name
from finitewatch.history.tables import FORMAT_VERSION, TIME, Table
from finitewatch.protocol.limits import MAX_COLUMNS
from finitewatch.stages.recent import size_of
from finitewatch.storage import replacing

_Item = TypeVar("_Item")

_ROWS_PER_GROUP = 1 << 17
# Columns that only some rows have are padded with nulls, which take memory until they are written.
_ALWAYS_ALLOWED_CELLS, _MAX_PADDING_FACTOR = 1 << 22, 3


def write_file(store: Store, table: Table, frame: pl.DataFrame) -> DataFile:
    """Writes a durable, uncommitted file. All rows must be from the same day."""
    times = frame[TIME].dt.epoch("ns")
    earliest = frame["first_seen"].dt.epoch("ns") if "first_seen" in frame else times
    first_ns, last_ns = int(earliest.to_numpy().min()), int(times.to_numpy().max())
    day = datetime.fromtimestamp(last_ns // 10**9, UTC).date()
    name = f"history/{table}/date={day}/{new_name('.parquet')}"
    store.make_folder((store.folder / name).parent)
    with replacing(store.folder / name) as file:
        # A Python file object would need the GIL for each page.
        with pa.OSFile(os.fsencode(file.name), "wb") as direct:
            _write(frame.to_arrow(compat_level=pl.CompatLevel.oldest()), direct)
        size = file.seek(0, os.SEEK_END)
    return DataFile(name, table, frame.height, size, size_of(frame), first_ns, last_ns)


def _write(table: pa.Table, file: pa.NativeFile) -> None:
    """These settings write half the bytes of Arrow's defaults, in a third of the time.

    Below level 0, zstd does no entropy coding. On numbers that saves a fifth of the time, and cost
    1 to 8% in size on real counters.
    """
    types = dict(zip(table.column_names, table.schema.types, strict=True))
    text = [name for name, kind in types.items() if pa.types.is_large_string(kind)]
    encodings = {
        name: "BYTE_STREAM_SPLIT" if pa.types.is_floating(kind) else "DELTA_BINARY_PACKED"
        for name, kind in types.items()
        if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_timestamp(kind)
    }
    parquet.write_table(
        table.replace_schema_metadata({"finitewatch.format_version": str(FORMAT_VERSION)}),
        file,
        _ROWS_PER_GROUP,
        compression="zstd",
        compression_level={name: 1 if name in text else -1 for name in types},
        write_batch_size=1 << 14,
        use_dictionary=text,
        column_encoding=encodings,
        write_statistics=[name for name in ("job_id", TIME, "record_id") if name in types],
        write_page_checksum=True,
    )


@dataclass(slots=True)
class _Group(Generic[_Item]):
    items: list[_Item]
    columns: dict[str, tuple[str, pl.DataType]]  # SQL ignores the case of names
    rows: int
    cells: int

    def can_merge(self, other: "_Group[_Item]") -> bool:
        if any(self.columns.get(key, kind) != kind for key, kind in other.columns.items()):
            return False
        width = len(self.columns.keys() | other.columns.keys())
        max_cells = max(_ALWAYS_ALLOWED_CELLS, _MAX_PADDING_FACTOR * (self.cells + other.cells))
        widest = max(MAX_COLUMNS, len(self.columns), len(other.columns))
        return width <= widest and width * (self.rows + other.rows) <= max_cells


def group_by_schema(
    items: Iterable[_Item], shape: Callable[[_Item], tuple[Mapping[str, pl.DataType], int]]
) -> list[list[_Item]]:
    """Groups items that can be concatenated without a cast, which could round an integer."""
    groups: list[_Group[_Item]] = []
    for item in items:
        schema, rows = shape(item)
        columns = {name.casefold(): (name, kind) for name, kind in schema.items()}
        new = _Group([item], columns, rows, rows * len(columns))
        if (group := next((each for each in groups if each.can_merge(new)), None)) is None:
            groups.append(new)
            continue
        group.items.append(item)
        group.columns |= columns
        group.rows, group.cells = group.rows + rows, group.cells + new.cells
    return [each.items for each in groups]

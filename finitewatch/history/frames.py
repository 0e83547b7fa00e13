"""Reads committed files of history as frames."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from finitewatch.history.manifest import DataFile
from finitewatch.history.reading import open_committed
from finitewatch.storage import StoreError


def read_frames(
    folder: Path,
    wanted: Callable[[DataFile], bool],
    equal: Mapping[str, str],
    columns: Sequence[str] | None = None,
) -> Iterator[pl.DataFrame]:
    """The rows of each wanted file that have the values in `equal`, oldest file first."""
    with open_committed(folder, wanted) as paths:
        for file in sorted(paths, key=lambda each: each.first_ns):
            try:
                found = _read(paths[file], equal, columns)
            except (pa.ArrowException, OSError) as error:
                raise StoreError(f"{folder / file.path} cannot be read: {error!s:.200}") from None
            yield pl.DataFrame(found)


def _read(path: str, equal: Mapping[str, str], columns: Sequence[str] | None) -> pa.Table:
    """Looks at the columns of `equal` first, because most files have no such row."""
    with parquet.ParquetFile(path, page_checksum_verification=True) as file:
        schema = file.schema_arrow
        names = [name for name in columns or schema.names if name in schema.names]
        # By number, because Arrow would take the dot in a counter's name for a path.
        leaves = [n for n, leaf in enumerate(file.reader.column_paths) if leaf[0] in names]
        parts = [schema.empty_table().select([name for name in schema.names if name in names])]
        for group in range(file.num_row_groups):
            keys = file.read_row_group(group, list(equal), use_threads=False)
            tests = [pc.equal(keys[name], value) for name, value in equal.items()]
            mask = reduce(pc.and_, tests) if tests else None
            if mask is None or pc.any(mask).as_py():
                rows = file.reader.read_row_group(group, leaves, use_threads=False)
                parts.append(rows if mask is None else rows.filter(mask))
        return pa.concat_tables(parts[1:] or parts)

"""Runs one SELECT over a data folder's history, with DuckDB.

The statement comes from whoever reaches the daemon, so it may read those files and nothing else.
Text from jobs is only ever data here: no name of theirs is part of any statement.
"""

import base64
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb

from finitewatch.history.manifest import DataFile
from finitewatch.history.reading import committed
from finitewatch.history.tables import KEYS, REVISION, Table, schema_of

_ROWS_AT_ONCE = 2048
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}


class QueryError(Exception):
    pass


@contextmanager
def select(
    folder: Path, sql: str, **settings: Any
) -> Iterator[tuple[list[str], Iterator[list[Any]]]]:
    """The columns' names, and rows that JSON can hold."""
    named = [table for table in Table if re.search(rf"\b{table}\b", sql, re.IGNORECASE)]
    tables = named or list(Table)
    with (
        committed(folder, lambda file: file.table in tables) as paths,
        duckdb.connect(config=_SETTINGS | settings) as database,
    ):
        try:
            statements = database.extract_statements(sql)
            if [each.type for each in statements] != [duckdb.StatementType.SELECT]:
                raise QueryError(f"give one SELECT statement, over {', '.join(Table)}")
            _prepare(database, tables, paths)
            reader = database.sql(sql).to_arrow_reader(_ROWS_AT_ONCE)
            yield _distinct(reader.schema.names), _rows(reader)
        except BrokenPipeError:
            raise
        except (duckdb.Error, OSError, OverflowError, MemoryError, ValueError) as error:
            shown = {path: str(folder / file.path) for file, path in paths.items()}
            cause = re.sub(r"/proc/self/fd/\d+", lambda m: shown.get(m[0], m[0]), str(error))
            known = f"\nThe tables are {', '.join(Table)}." * ("Table with name" in cause)
            raise QueryError(f"{cause:.2000}{known}") from None


def _prepare(
    database: duckdb.DuckDBPyConnection, tables: list[Table], paths: dict[DataFile, str]
) -> None:
    database.execute("SET TimeZone = 'UTC'")
    database.execute("SET enable_progress_bar = false")
    database.execute("SET allowed_paths = ?::VARCHAR[]", [list(paths.values())])
    database.execute("SET enable_external_access = false")
    database.execute("SET lock_configuration = true")
    for table in tables:
        files = [
            paths[file] for file in sorted(paths, key=lambda f: f.last_ns) if file.table is table
        ]
        if not files:
            database.from_arrow(schema_of(table).empty_table()).create_view(table)
            continue
        latest = ""
        if table in KEYS:
            keys = ", ".join(KEYS[table])
            latest = f"QUALIFY row_number() OVER (PARTITION BY {keys} ORDER BY {REVISION} DESC) = 1"
        source = f"read_parquet({files}, union_by_name = true, hive_partitioning = false)"
        database.execute(f"CREATE VIEW {table} AS SELECT * FROM {source} {latest}")


def _distinct(names: list[str]) -> list[str]:
    chosen: dict[str, None] = {}
    for name in names:
        while name in chosen:
            name += "_"
        chosen[name] = None
    return list(chosen)


def _rows(reader: Any) -> Iterator[list[Any]]:
    for batch in reader:
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield list(map(_plain, row))


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else None
        case Decimal():
            return int(value) if value == value.to_integral_value() else float(value)
        case datetime() if value.tzinfo:
            return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
        case date() | time():
            return value.isoformat()
        case bytes():
            return base64.b64encode(value).decode()
        case dict():
            return {str(key): _plain(each) for key, each in value.items()}
        case list() | tuple() if not hasattr(value, "months"):
            return list(map(_plain, value))
    return str(value)

"""`finitewatch query`."""

import json
import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from finitewatch.cli.daemon_api import DEFAULT_URL, Url, request
from finitewatch.cli.terminal import Format, FormatOption, fail, print_csv, say
from finitewatch.reports.roofline.captions import counted, printable

_TABLE_ROWS = 1000
_CELL_CHARS = 200
_TIMEOUT_SECONDS = 3600  # the daemon has a limit of its own


def query(
    sql: Annotated[
        str, typer.Argument(metavar="SQL", help="One SELECT, or - to read it from stdin.")
    ],
    url: Url = DEFAULT_URL,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Read this data folder, and ask no daemon."),
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Run SQL over history: records, quarantine, tensors, incidents, jobs, rooflines, set_aside."""
    sql = (sys.stdin.read() if sql == "-" else sql).encode(errors="replace").decode()
    if data_dir is None:
        route = f"query?non_finite={'null' if form is Format.JSON else 'literal'}"
        answer = request(url, route, body=sql.encode(), timeout_seconds=_TIMEOUT_SECONDS)
        _print(answer["columns"], (list(row.values()) for row in answer["rows"]), form)
        if not answer["complete"]:
            say("warning: the daemon is behind or cannot commit, so its latest records are missing")
        return
    from finitewatch.history.sql import QueryError, finite, select
    from finitewatch.storage import StoreError

    try:
        with select(data_dir, sql) as (columns, rows):
            _print(columns, map(finite, rows) if form is Format.JSON else rows, form)
    except (QueryError, StoreError) as error:
        fail(error)
    except BrokenPipeError:
        raise
    except OSError as error:
        fail(f"{error.filename}: cannot be read: {error.strerror}")


def _print(columns: Sequence[str], rows: Iterable[Sequence[Any]], form: Format) -> None:
    if form is Format.JSON:
        sys.stdout.write(f'{{"columns": {json.dumps(columns)}, "rows": [')
        for index, row in enumerate(rows):
            sys.stdout.write(
                f"{',' * bool(index)}\n{json.dumps(dict(zip(columns, row, strict=True)))}"
            )
        print("\n]}")
    elif form is Format.CSV:
        print_csv(columns, ([_flat(cell) for cell in row] for row in rows))
    else:
        shown = list(islice(rows, _TABLE_ROWS + 1))
        _print_table(columns, shown[:_TABLE_ROWS])
        more = f"the first {_TABLE_ROWS:,} rows; --format csv or json gives all"
        say(more if len(shown) > _TABLE_ROWS else counted(len(shown), "row"))


def _print_table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Ignores the terminal's width, since fitting `SELECT *` would cut digits and columns."""
    padded = []
    for name, *cells in zip(columns, *rows, strict=True):
        texts = [_shown(name), *map(_shown, cells)]
        width = max(map(cell_len, texts))
        texts.insert(1, "─" * width)
        is_number = all(type(cell) in (int, float, type(None)) for cell in cells)
        gaps = [(text, " " * (width - cell_len(text))) for text in texts]
        padded.append([gap + text if is_number else text + gap for text, gap in gaps])
    for line in zip(*padded, strict=True):
        print("  ".join(line).rstrip())


def _flat(cell: Any) -> Any:
    return json.dumps(cell) if isinstance(cell, list | dict) else cell


def _shown(cell: Any) -> str:
    text = "" if cell is None else str(_flat(cell))
    return printable(f"{text[: _CELL_CHARS - 1]}…" if len(text) > _CELL_CHARS else text)

"""Output and exit codes for all commands. Data goes to stdout, and messages to stderr."""

import csv
import json
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from finitewatch.reports.roofline.captions import printable

_PIPE_WIDTH = 200


class Exit(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    UNREACHABLE = 3


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


class TableOrJson(StrEnum):
    TABLE = "table"
    JSON = "json"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]


def say(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)


def fail(message: object, code: Exit = Exit.BAD_INPUT) -> NoReturn:
    say(f"error: {message}")
    raise typer.Exit(code)


def log_to_stderr() -> None:
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z"
    )
    logging.getLogger("finitewatch").setLevel(logging.INFO)


def width() -> int:
    return Console().width if sys.stdout.isatty() or "COLUMNS" in os.environ else _PIPE_WIDTH


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: Sequence[str] = ()
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        if header in numbers:
            table.add_column(Text(printable(header)), justify="right", no_wrap=True)
        else:
            table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable("" if cell is None else str(cell))) for cell in row))
    Console(width=width()).print(table)


def print_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def as_text(cell: object) -> object:
        """A spreadsheet would run a cell that starts like a formula."""
        if not isinstance(cell, str):
            return cell
        return "'" * cell.startswith(("=", "+", "-", "@")) + printable(cell)

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([map(as_text, headers)] if headers else [])
    writer.writerows(map(as_text, row) for row in rows)


def print_rows(form: Format, key: str, headers: Sequence[str], rows: list[dict[str, Any]]) -> None:
    """`key` names the list in JSON."""
    cells = [[row[header] for header in headers] for row in rows]
    if form is Format.JSON:
        print_json({key: rows})
    elif form is Format.CSV:
        print_csv(headers, cells)
    else:
        numbers = [h for h in headers if rows and all(type(row[h]) is int for row in rows)]
        print_table(headers, cells, numbers=numbers)


def write_file(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        fail(f"{path}: cannot be written: {error.strerror}")
    say(f"wrote {path}")

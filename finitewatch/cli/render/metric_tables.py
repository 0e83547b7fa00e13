"""The metrics of a report, as tables, JSON or CSV.

There can be millions, so they are streamed. Rich is not used, because it takes a millisecond for
each row.
"""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, islice
from typing import Any

from finitewatch.cli import terminal
from finitewatch.cli.terminal import Format
from finitewatch.reports.analysis.selection import By
from finitewatch.reports.roofline import captions
from finitewatch.reports.roofline.captions import printable

Json = Mapping[str, Any]

SPELLED = {"nan": "NaN", "posinf": "+Inf", "neginf": "-Inf", "out_of_range": "out of range"}
_CSV = (
    *("group", "table", "metric_id", "metric", "column", "unit", "value", "verdict", "cause"),
    *SPELLED,
    "absent",
)
_SCALED_UNITS = {"FLOP": "FLOP", "FLOP/s": "FLOP/s", "bytes": "B", "bytes/s": "B/s", "Hz": "Hz"}


def print_metrics(report: Json, by: By, form: Format) -> None:
    if form is Format.JSON:
        _print_json(report)
    elif form is Format.CSV:
        terminal.print_csv(_CSV, ([row[key] for key in _CSV] for row in report["metrics"]))
    else:
        for index, rows in enumerate(_groups(report["metrics"])):
            lines = _heading(rows[0], by, is_first=not index)
            for table, cells in groupby(rows, lambda row: row["table"]):
                lines += [""] * bool(lines and lines[-1] and lines[-1][0] != "=")
                if table is None:
                    lines += _plain_table(cells)
                else:
                    lines += [printable(f"{table} {report['tables'][str(table)]}"), *_panel(cells)]
            print("\n".join(lines))


def _print_json(report: Json) -> None:
    """Writes one metric per line."""
    encode, write = json.JSONEncoder(allow_nan=False).encode, sys.stdout.write
    write('{\n  "metrics": [')
    rows, before = iter(report["metrics"]), "\n    "
    while lines := ",\n    ".join(map(encode, islice(rows, 1000))):
        write(before + lines)
        before = ",\n    "
    rest = {key: value for key, value in report.items() if key != "metrics"}
    write(f"\n  ],{json.dumps(rest, indent=2, allow_nan=False)[1:]}\n")


def _groups(rows: Iterable[Json]) -> Iterable[list[Json]]:
    """Dispatches can share an id, so a group ends where its first metric comes again."""
    group: list[Json] = []
    for row in rows:
        if group and all(row[key] == group[0][key] for key in ("table", "metric", "column")):
            yield group
            group = []
        group.append(row)
    if group:
        yield group


def _heading(row: Json, by: By, *, is_first: bool) -> list[str]:
    if by is By.ALL:
        return []
    width = terminal.width()
    title = captions.shorten(row.get("kernel") or row["group"] or "(other kernels)", width - 24)
    title = f"dispatch {row['group']}: {title}" if by is By.DISPATCH else title
    return [*[""] * (not is_first), title, "=" * min(len(title), width)]


def _plain_table(rows: Iterable[Json]) -> list[str]:
    cells = [[row["metric"], *_with_unit(row), _left_out([row])] for row in rows]
    return _aligned(["metric", "value", "unit", "left out"], cells, numbers={1})


def _with_unit(row: Json) -> tuple[str, str]:
    value, unit = row["value"], row["unit"] or ""
    if not isinstance(value, float) or value < 0 or unit not in (*_SCALED_UNITS, "ns"):
        return _number(row), unit
    is_time = unit == "ns"
    text = (
        captions.duration(value / 1e9) if is_time else captions.scaled(value, _SCALED_UNITS[unit])
    )
    number, _, unit = text.partition(" ")
    return number, unit


def _panel(cells: Iterable[Json]) -> list[str]:
    rows = [list(row) for _, row in groupby(cells, lambda cell: cell["metric_id"])]
    titles = list(dict.fromkeys(cell["column"] for row in rows for cell in row))
    table = []
    for row in rows:
        shown = {cell["column"]: _number(cell) for cell in row}
        numbers = [shown.get(title, "") for title in titles]
        first = row[0]
        table.append([first["metric_id"], first["metric"], *numbers, first["unit"], _left_out(row)])
    headers = ["id", "metric", *titles, "unit", "left out"]
    return _aligned(headers, table, numbers=set(range(2, 2 + len(titles))))


def _number(row: Json) -> str:
    value = row["value"]
    if isinstance(value, str):
        return value
    if value is None:
        return SPELLED.get(row["verdict"], "-")
    if abs(value) >= 1e15 or abs(value) < 1000:
        return f"{value + 0.0:.4g}"
    return f"{value:,.0f}"


def _left_out(cells: Sequence[Json]) -> str:
    """Takes the maximum, not the sum: a row's columns mostly aggregate the same values."""
    counts = {kind: max(cell[kind] for cell in cells) for kind in (*SPELLED, "absent")}
    return ", ".join(f"{n:,} {SPELLED.get(kind, kind)}" for kind, n in counts.items() if n)


def _aligned(headers: list[str], rows: list[list[Any]], numbers: set[int]) -> list[str]:
    """Columns that are empty throughout are left out."""
    columns = []
    for index, cells in enumerate(zip(headers, *rows, strict=True)):
        texts = [cell if cell and cell.isprintable() else printable(cell or "") for cell in cells]
        if any(texts[1:]):
            width = max(map(len, texts))
            pad = str.rjust if index in numbers else str.ljust
            columns.append([pad(text, width) for text in (texts[0], "─" * width, *texts[1:])])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]

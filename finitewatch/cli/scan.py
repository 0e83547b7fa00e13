"""`finitewatch scan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finitewatch.cli import terminal
from finitewatch.cli.terminal import Exit, Format, FormatOption, say
from finitewatch.files.readers.errors import ReadError

if TYPE_CHECKING:
    from finitewatch.files.tensor_files import SavedTensor

_COUNTS = ("nan", "posinf", "neginf", "elements")
_COLUMNS = ("file", "tensor", "dtype", "shape", *_COUNTS, "abs_max", "first")


def scan(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help=".npy, .npz, .safetensors or .pt files.")
    ],
    first: Annotated[int, typer.Option(min=0, help="Invalid positions to list per tensor.")] = 3,
    every: Annotated[
        bool, typer.Option("--all", help="List clean tensors in the table too.")
    ] = False,
    form: FormatOption = Format.TABLE,
) -> None:
    """Find NaN and Inf in saved tensors. Exits with 1 if there are any."""
    from finitewatch.files.tensor_files import read_tensors

    rows: list[dict[str, Any]] = []
    unread = 0
    for path in files:
        try:
            for saved in read_tensors(path):
                if saved.skipped is None:
                    rows.append({"file": str(path)} | _row(saved, first))
                else:
                    unread += saved.may_hide_nan
                    level = "error" if saved.may_hide_nan else "note"
                    say(f"{level}: {path}: {saved.name or 'the array'} is skipped: {saved.skipped}")
        except ReadError as error:
            unread += 1
            say(f"error: {error}")
    invalid = [row for row in rows if row["nan"] or row["posinf"] or row["neginf"]]
    if form is Format.JSON:
        terminal.print_json({"tensors": rows})
    elif form is Format.CSV:
        terminal.print_csv(_COLUMNS, map(_cells, rows))
    elif shown := rows if every else invalid:
        skip = len(files) == 1
        cells = (_cells(row, rounded=True)[skip:] for row in shown)
        terminal.print_table(_COLUMNS[skip:], cells, numbers=[*_COUNTS, "abs_max"])
    if rows or not unread:
        say(f"{len(invalid):,} of {len(rows):,} tensors hold NaN or Inf.")
    if invalid or unread:
        raise typer.Exit(Exit.BAD_INPUT if unread else Exit.FAILED)


def _row(saved: "SavedTensor", first: int) -> dict[str, Any]:
    from finitewatch.agent.census.census import census, census_of_bits
    from finitewatch.agent.census.counts import spell_value

    if saved.dtype is None:
        found = census(saved.array, first=first)
    else:
        found = census_of_bits(saved.array, saved.dtype, first=first)
    return {
        "tensor": saved.name,
        **{key: getattr(found, key) for key in ("dtype", "shape", *_COUNTS, "abs_max")},
        "first": [{"position": at, "value": spell_value(value)} for at, value in found.first],
    }


def _cells(row: dict[str, Any], *, rounded: bool = False) -> list[object]:
    shown = row | {
        "shape": str(list(row["shape"])),
        "first": ", ".join(f"{list(each['position'])} {each['value']}" for each in row["first"]),
    }
    if rounded and row["abs_max"] is not None:
        shown["abs_max"] = f"{row['abs_max']:.4g}"
    return [shown[column] for column in _COLUMNS]

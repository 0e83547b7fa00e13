"""`finitewatch roofline`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from finitewatch.cli import terminal
from finitewatch.cli.daemon_api import DEFAULT_URL, Url, fetch
from finitewatch.cli.roofline_table import print_roofline, print_roofline_csv
from finitewatch.cli.terminal import Format, FormatOption, fail, say

_SUFFIXES = (".json", ".svg", ".png")
_WARNINGS_SHOWN = 20


def roofline(
    job_id: Annotated[str, typer.Option(help="The job, as the daemon knows it.")],
    url: Url = DEFAULT_URL,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write a .json, .svg or .png file."),
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Show a job's roofline."""
    suffix = output.suffix.lower() if output else None
    if output and suffix not in _SUFFIXES:
        fail(f"{output}: the name must end in one of {', '.join(_SUFFIXES)}")
    report = fetch(url, job_id, "roofline")
    if output and suffix == ".json":
        terminal.write_file(output, json.dumps(report, indent=2).encode())
    elif output and suffix:
        from finitewatch.roofline.picture import draw

        terminal.write_file(output, draw(report, suffix[1:]))
    elif form is Format.JSON:
        terminal.print_json(report)
    elif form is Format.CSV:
        print_roofline_csv(report)
    else:
        print_roofline(report)
    for warning in report["warnings"][:_WARNINGS_SHOWN]:
        say(f"warning: {warning}")
    if len(report["warnings"]) > _WARNINGS_SHOWN:
        say(f"and {len(report['warnings']) - _WARNINGS_SHOWN} more warnings, in the JSON")

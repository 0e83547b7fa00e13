"""`finitewatch compare`."""

import json
import os
import textwrap
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from finitewatch.cli import capture_options as options
from finitewatch.cli import terminal
from finitewatch.cli.daemon_api import DEFAULT_URL, Url, fetch
from finitewatch.cli.daemon_options import Packs
from finitewatch.cli.terminal import Format, FormatOption, fail, say
from finitewatch.reports.comparison import changes, words
from finitewatch.reports.comparison.runs import Run, run_of_job
from finitewatch.reports.roofline.captions import Json

_WARNINGS_SHOWN = 20
_OF_KERNEL = ("kernel", "change", "ratio", "noise", "noise_source", "seconds_added")
_OF_SIDE = [(side, key) for side in ("before", "after") for key in ("launches", "mean_seconds")]


def compare(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="BEFORE AFTER", help="Each a profiler's file or folder, or else a job."
        ),
    ] = None,
    job_ids: Annotated[
        list[str] | None,
        typer.Option(
            "--job-id", help="A job, even if a file has its name. Comes after the others."
        ),
    ] = None,
    url: Url = DEFAULT_URL,
    threshold: Annotated[
        float,
        typer.Option(min=0, max=1000, metavar="PERCENT", help="The least change that counts."),
    ] = 100 * changes.THRESHOLD,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write a .html or .json file."),
    ] = None,
    packs: Packs = None,
    facts: options.Facts = None,
    decimal: options.DecimalOption = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Show which kernels have become slower or faster, and what has changed in invalid values."""
    if len(names or ()) + len(job_ids or ()) != 2:
        fail("name two files, folders or jobs: the earlier and then the later")
    if output and output.suffix.lower() not in (".html", ".json"):
        fail(f"{output}: the name must end in .html or .json")
    if not threshold >= 0:
        fail("--threshold takes a number")

    def from_path(name: str) -> Run:
        from finitewatch.reports.analysis import captures

        with options.open_capture(Path(name), decimal, facts) as (capture, context):
            catalog = captures.catalog_for(capture, packs or (), context)
            return captures.run_to_compare(capture, name, catalog, context)

    def from_name(name: str) -> Run:
        if os.path.exists(name):  # noqa: PTH110 (Path.exists raises on some names)
            return from_path(name)
        try:
            return _from_job(url, name)
        except typer.Exit:
            fail(f"{name}: no such file or folder, and no such job could be read")

    before, after = [*map(from_name, names or ()), *map(partial(_from_job, url), job_ids or ())]
    report = changes.compare(before, after, threshold / 100)
    if output:
        terminal.write_file(output, _as_file(report, output.suffix.lower()))
    elif form is Format.JSON:
        terminal.print_json(report)
    else:
        (_print_csv if form is Format.CSV else _print_tables)(report)
    for warning in report["warnings"][:_WARNINGS_SHOWN]:
        say(f"warning: {warning}")


def _from_job(url: str, job_id: str) -> Run:
    """The whole of its latest run, and not only a current job's window."""
    incidents = fetch(url, job_id, "incidents", {})
    if "first_seen" not in incidents:
        fail(f"the daemon at {url} is older than this command; upgrade it")
    return run_of_job(
        fetch(url, job_id, "roofline", {"since": [incidents["first_seen"]]}), incidents
    )


def _as_file(report: Json, suffix: str) -> bytes:
    from finitewatch.reports.comparison.page import as_page

    return as_page(report) if suffix == ".html" else json.dumps(report, indent=2).encode()


def _print_tables(report: Json) -> None:
    width = terminal.width()
    for text in (report["summary"], words.totals(report)):
        print(textwrap.fill(text, min(width, 100)))
    for headers, rows in (
        (words.KERNEL_HEADERS, words.kernel_rows(words.worth_showing(report), max(16, width - 64))),
        (words.INVALID_HEADERS, words.invalid_rows(report)),
    ):
        if rows:
            print()
            terminal.print_table(headers, (row.cells for row in rows), numbers=headers[1:])
    say(words.about_noise(report))


def _print_csv(report: Json) -> None:
    terminal.print_csv(
        [*_OF_KERNEL, *(f"{key}_{side}" for side, key in _OF_SIDE)],
        (
            [
                *map(kernel.get, _OF_KERNEL),
                *((kernel[side] or {}).get(key) for side, key in _OF_SIDE),
            ]
            for kernel in (*report["kernels"], *report["unchanged"])
        ),
    )

"""`finitewatch roofline`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from finitewatch.cli import capture_options as options
from finitewatch.cli import terminal
from finitewatch.cli.daemon_api import DEFAULT_URL, Url, fetch
from finitewatch.cli.daemon_options import Packs
from finitewatch.cli.render.roofline_table import print_roofline, print_roofline_csv
from finitewatch.cli.terminal import Format, FormatOption, fail, say
from finitewatch.cli.times import Since, Until, time_range
from finitewatch.reports.roofline.captions import Json

_SUFFIXES = (".json", ".svg", ".png", ".html")
_WARNINGS_SHOWN = 20


def roofline(
    path: options.CapturePath = None,
    job_ids: options.JobIds = None,
    url: Url = DEFAULT_URL,
    since: Since = None,
    until: Until = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write a .json, .svg, .png or .html file."
        ),
    ] = None,
    packs: Packs = None,
    kernels: options.Kernels = None,
    facts: options.Facts = None,
    decimal: options.DecimalOption = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Show the roofline of a profiler's capture, or of a daemon's job."""
    job_id = options.one_source(
        path, job_ids, pack=packs, kernel=kernels, set=facts, decimal=decimal
    )
    if path and (since or until):
        fail("--since and --until go with --job-id")
    if output and output.suffix.lower() not in _SUFFIXES:
        fail(f"{output}: the name must end in one of {', '.join(_SUFFIXES)}")
    if path is None:
        report = fetch(url, job_id, "roofline", time_range(since, until))
        if "summary" not in report:
            fail(f"the daemon at {url} is older than this command; upgrade it")
    else:
        from finitewatch.reports.analysis import captures

        with options.open_capture(path, decimal, facts) as (capture, context):
            catalog = captures.catalog_for(capture, packs or (), context)
            report = captures.roofline(
                capture, path.resolve().name, catalog, kernels or (), context
            )
    if output:
        terminal.write_file(output, _as_file(report, output.suffix.lower()[1:]))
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


def _as_file(report: Json, kind: str) -> bytes:
    if kind == "json":
        return json.dumps(report, indent=2).encode()
    from finitewatch.reports.roofline.page import as_page
    from finitewatch.reports.roofline.picture import draw

    return as_page(dict(report)) if kind == "html" else draw(report, kind)

"""`finitewatch explain`."""

from enum import StrEnum
from typing import Annotated

import typer

from finitewatch.cli.daemon_api import DEFAULT_URL, Url, fetch
from finitewatch.cli.render.explanation import explanation
from finitewatch.cli.terminal import print_json
from finitewatch.cli.times import Since, Until, time_range


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


def explain(
    job_id: Annotated[str, typer.Argument(metavar="JOB", help="As `finitewatch status` lists it.")],
    url: Url = DEFAULT_URL,
    since: Since = None,
    until: Until = None,
    form: Annotated[Format, typer.Option("--format", help="Words or JSON.")] = Format.TABLE,
) -> None:
    """Say where a job's NaN began, how it spread and what to do."""
    report = fetch(url, job_id, "incidents", time_range(since, until))
    if form is Format.JSON:
        print_json(report)
    else:
        print(explanation(report))

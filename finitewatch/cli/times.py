"""--since and --until."""

from typing import Annotated

import typer

from finitewatch.cli.terminal import fail
from finitewatch.reports.moments import EXAMPLES, parse_moment

Since = Annotated[
    str | None, typer.Option(metavar="TIME", help=f"From history, from a time {EXAMPLES}.")
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="From history, up to such a time.")]


def time_range(since: str | None, until: str | None) -> dict[str, list[str]]:
    """Returns the API's query parameters. A time without a zone is local time."""
    parameters: dict[str, list[str]] = {}
    for name, text in {"since": since, "until": until}.items():
        try:
            parameters |= {name: [parse_moment(text, None).isoformat()]} if text else {}
        except ValueError as error:
            fail(f"--{name}: {error}")
    return parameters

"""--since and --until."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from finitewatch.cli.terminal import fail

_HELP = "such as 2026-03-01, 2026-03-01T14:30, or 90m, 12h or 7d ago."
Since = Annotated[
    str | None, typer.Option(metavar="TIME", help=f"From history, from a time {_HELP}")
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="From history, up to such a time.")]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def time_range(since: str | None, until: str | None) -> dict[str, list[str]]:
    """Returns the API's query parameters. A time without a zone is local time."""
    given = {"since": since, "until": until}
    return {name: [_moment(name, text).isoformat()] for name, text in given.items() if text}


def _moment(name: str, text: str) -> datetime:
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])(?: ago)?", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: float(ago[1])})
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        fail(f"--{name}: {text!r:.60} is no time {_HELP}")

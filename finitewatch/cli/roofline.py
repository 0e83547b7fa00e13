"""`finitewatch roofline`."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from finitewatch.cli import terminal
from finitewatch.cli.roofline_table import print_roofline, print_roofline_csv
from finitewatch.cli.terminal import Exit, Format, FormatOption, fail, say
from finitewatch.wire.limits import DEFAULT_HTTP

_SUFFIXES = (".json", ".svg", ".png")
_TIMEOUT_SECONDS = 30
_WARNINGS_SHOWN = 20


def roofline(
    job_id: Annotated[str, typer.Option(help="The job, as the daemon knows it.")],
    url: Annotated[
        str, typer.Option(envvar="FINITEWATCH_URL", help="The daemon.")
    ] = f"http://{DEFAULT_HTTP}",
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
    report = _fetch(url if "://" in url else f"http://{url}", job_id)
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


def _fetch(url: str, job_id: str) -> Any:
    if not url.startswith(("http://", "https://")):
        fail(f"--url must start with http:// or https://, not {url!r}")
    address = f"{url.rstrip('/')}/api/v1/jobs/{quote(job_id, safe='')}/roofline"
    # Clusters set http_proxy for the internet, and that proxy cannot see the daemon.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(address, timeout=_TIMEOUT_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 404:
            fail(f"the daemon at {url} has no job {job_id!r}; {url}/api/v1/jobs lists its jobs")
        fail(f"{address} answered {error.code} {error.reason}", Exit.UNREACHABLE)
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        fail(
            f"no daemon answered at {url} ({cause!s:.100}). Start one with `finitewatch serve`, "
            "or name it with --url.",
            Exit.UNREACHABLE,
        )

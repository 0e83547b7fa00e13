"""Asks a running daemon, over HTTP."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import typer

from finitewatch.cli.terminal import Exit, fail
from finitewatch.wire.limits import DEFAULT_HTTP

DEFAULT_URL = f"http://{DEFAULT_HTTP}"
Url = Annotated[str, typer.Option(envvar="FINITEWATCH_URL", help="The daemon.")]

_TIMEOUT_SECONDS = 30


def fetch(
    url: str, job_id: str | None = None, route: str = "", query: dict[str, list[str]] | None = None
) -> Any:
    """The list of jobs, or one job's `route`."""
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    if not url.startswith(("http://", "https://")):
        fail(f"--url must start with http:// or https://, not {url!r}")
    address = f"{url}/api/v1/jobs"
    if job_id is not None:
        address += f"/{quote(job_id, safe='', errors='replace')}/{route}"
    if query:
        address += f"?{urlencode(query, doseq=True, errors='replace')}"
    # Clusters set http_proxy for the internet, and that proxy cannot see the daemon.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(address, timeout=_TIMEOUT_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 404 and job_id is not None:
            fail(f"the daemon at {url} has no job {job_id!r}; `finitewatch status` lists its jobs")
        if error.code == 400 and error.headers.get_content_type() == "application/json":
            fail(json.load(error).get("error"))
        fail(f"{address} answered {error.code} {error.reason}", Exit.UNREACHABLE)
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        fail(
            f"no daemon answered at {url} ({cause!s:.100}). Start one with `finitewatch serve`, "
            "or name it with --url.",
            Exit.UNREACHABLE,
        )

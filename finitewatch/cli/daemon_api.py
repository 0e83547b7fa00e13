"""The HTTP client of the commands that ask a running daemon."""

import json
import os
import ssl
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Annotated, Any, NoReturn
from urllib.parse import quote, urlencode

import typer

from finitewatch.cli.terminal import Exit, fail
from finitewatch.protocol.limits import DEFAULT_HTTP

DEFAULT_URL = f"http://{DEFAULT_HTTP}"
Url = Annotated[str, typer.Option(envvar="FINITEWATCH_URL", help="The daemon.")]

_TOKEN_FILE, _CA_FILE = "FINITEWATCH_TOKEN_FILE", "FINITEWATCH_CA_FILE"


def fetch(url: str, job_id: str, route: str, query: dict[str, list[str]]) -> Any:
    path = f"jobs/{quote(job_id, safe='', errors='replace')}/{route}"
    if {".", ".."}.intersection(job_id.split("/")):  # a proxy would resolve it in a path
        path, query = f"job/{route}", query | {"job": [job_id]}
    parameters = f"?{urlencode(query, doseq=True, errors='replace')}" if query else ""
    not_found = f"has no job {job_id!r}; `finitewatch status --since 7d` lists its jobs"
    return request(url, path + parameters, not_found=not_found)


def request(
    url: str,
    path: str,
    *,
    body: bytes | None = None,
    not_found: str | None = None,
    timeout_seconds: float = 60,
) -> Any:
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    if not url.startswith(("http://", "https://")):
        fail(f"--url must start with http:// or https://, not {url!r}")
    # Clusters set http_proxy for the internet, and that proxy cannot see the daemon.
    handlers = [urllib.request.ProxyHandler({}), *([_https()] if url.startswith("https") else [])]
    try:
        http_request = urllib.request.Request(
            f"{url}/api/v1/{path}", body, {"Content-Type": "application/sql"}
        )
        if token := _token():
            http_request.add_unredirected_header("Authorization", f"Bearer {token}")
        opener = urllib.request.build_opener(*handlers)
        with opener.open(http_request, timeout=timeout_seconds) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        _fail_on_status(url, error, not_found)
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            fail(
                f"the certificate of {url} is not trusted ({cause.verify_message}). {_CA_FILE} "
                "names one to trust.",
                Exit.UNREACHABLE,
            )
        advice = "Start one with `finitewatch serve`"
        if isinstance(cause, ssl.SSLError):
            advice = "If it has no TLS, use http://"
        elif isinstance(cause, ConnectionResetError | HTTPException) and url.startswith("http:"):
            advice = "If it has TLS, use https://"
        fail(
            f"no daemon answered at {url} ({cause!s:.100}). {advice}, or name it with --url.",
            Exit.UNREACHABLE,
        )


def _fail_on_status(url: str, error: urllib.error.HTTPError, not_found: str | None) -> NoReturn:
    if error.code == 404 and not_found:
        fail(f"the daemon at {url} {not_found}")
    try:
        cause = str(json.load(error)["error"])
    except (OSError, HTTPException, ValueError, KeyError, TypeError):
        cause = f"{error.code} {error.reason}"
    if error.code in (400, 413):
        fail(cause)
    advice = f"; {_TOKEN_FILE} names the file that holds it" * (error.code == 401)
    fail(f"{url} answered: {cause}{advice}", Exit.UNREACHABLE)


def _token() -> str | None:
    if not (path := os.environ.get(_TOKEN_FILE)):
        return None
    from finitewatch.protocol.keys import KeyFileError, read_token

    try:
        return read_token(Path(path))
    except KeyFileError as error:
        fail(f"{_TOKEN_FILE}: {error}")


def _https() -> urllib.request.BaseHandler:
    path = os.environ.get(_CA_FILE) or None
    try:
        return urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=path))
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        fail(f"{_CA_FILE}: {path} cannot be used: {cause}")

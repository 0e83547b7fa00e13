"""What all routes share: checks of query parameters, and errors as JSON."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute

from finitewatch.history.past import Span
from finitewatch.reports.job_search import STATUSES, Filters
from finitewatch.reports.moments import parse_moment
from finitewatch.stages.outcomes import Outcome
from finitewatch.storage import StoreError

_EXPECTED_ERRORS = (HTTPException, StoreError)
_MAX_TERMS, _MAX_LIMIT = 256, 100_000


def build_app(*routes: BaseRoute) -> Starlette:
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(_EXPECTED_ERRORS, _as_json))


def choice(request: Request, name: str, choices: Sequence[str]) -> str:
    return _check_choice(name, request.query_params.get(name, choices[0]), choices)


def _check_choice(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise HTTPException(400, f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")
    return value


def moment(request: Request, name: str, default: str = "") -> datetime | None:
    """A time without a zone is UTC."""
    text = request.query_params.get(name) or default
    try:
        return parse_moment(text, UTC) if text else None
    except ValueError as error:
        raise HTTPException(400, f"{name}: {error}") from None


def span(request: Request) -> Span | None:
    since, until = _period(request)
    ends = {
        name: min(max(round(end.timestamp() * 1e6) * 1000, 0), Span().until_ns)
        for name, end in (("since_ns", since), ("until_ns", until))
        if end
    }
    return Span(**ends) if ends else None


def filters(request: Request, since: str = "") -> Filters:
    """`since` applies if the request names no period."""
    given = {
        name: tuple(filter(None, map(str.strip, request.query_params.getlist(name))))
        for name in ("severity", "outcome", "node", "user")
    }
    for name, choices in (("severity", STATUSES), ("outcome", list(Outcome))):
        for value in given[name]:
            _check_choice(name, value, choices)
    find = request.query_params.get("find", "")
    if len(find.split()) > _MAX_TERMS or sum(map(len, given.values())) > _MAX_TERMS:
        raise HTTPException(400, f"a search has at most {_MAX_TERMS} words and filters")
    start, end = _period(request, since)
    return Filters(start, end, find, **given)


def limit(request: Request, default: int | None) -> int | None:
    if (text := request.query_params.get("limit")) is None:
        return default
    if not (re.fullmatch("[0-9]{1,6}", text) and int(text) <= _MAX_LIMIT):
        raise HTTPException(400, f"limit must be from 0 to {_MAX_LIMIT}, not {text!r:.60}")
    return int(text)


def _period(request: Request, default: str = "") -> tuple[datetime | None, datetime | None]:
    until = moment(request, "until")
    since = moment(request, "since", "" if until else default)
    if since and until and since > until:
        raise HTTPException(400, "since is after until")
    return since, until


def _as_json(_: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return JSONResponse({"error": str(error)}, 500)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)

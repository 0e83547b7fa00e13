"""What all routes share: checks of query parameters, and errors as JSON."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute

from finitewatch.storage import StoreError

_EXPECTED_ERRORS = (HTTPException, StoreError)


def build_app(*routes: BaseRoute) -> Starlette:
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(_EXPECTED_ERRORS, _as_json))


def choice(request: Request, name: str, choices: Sequence[str]) -> str:
    value = request.query_params.get(name, choices[0])
    if value not in choices:
        raise HTTPException(400, f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")
    return value


def _as_json(_: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return JSONResponse({"error": str(error)}, 500)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)

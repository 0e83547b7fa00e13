"""The HTTP routes that are about no one job. Handlers run in threads and read only snapshots."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from prometheus_client import CollectorRegistry
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from finitewatch.exporters.api.requests import choice
from finitewatch.exporters.job_list import Listing
from finitewatch.exporters.prometheus.exposition import exposition
from finitewatch.exporters.web.routes import list_routes
from finitewatch.history.sql_process import MAX_SQL_BYTES, BusyError, Queries, QueryRefusedError

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_OF_A_JOB = re.compile(r"/api/v1/jobs/(.+)/\w+", re.DOTALL)


class Status(Protocol):
    @property
    def is_replaying(self) -> bool: ...

    @property
    def why_not_ready(self) -> str | None: ...


class Site(Protocol):
    """All the jobs: of one daemon, or of a cluster."""

    def listing(self, *, caught_up: bool) -> Listing: ...

    def ask_for_commit(self) -> bool:
        """Whether history has all that has been acknowledged so far."""


def job_of(scope: Scope) -> str | None:
    if scope["path"] in ("/", "/ui/roofline"):
        return QueryParams(scope["query_string"]).get("job")
    found = _OF_A_JOB.fullmatch(scope["path"])
    return found[1] if found else None


def by_job(of_a_job: ASGIApp, otherwise: ASGIApp) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (otherwise if job_of(scope) is None else of_a_job)(scope, receive, send)

    return app


def status_routes(status: Status, registry: CollectorRegistry) -> Sequence[BaseRoute]:
    def metrics(_: Request) -> Response:
        if status.is_replaying:
            # Counters are behind their last scraped values, which Prometheus would take for resets.
            return PlainTextResponse("replaying the journal\n", 503)
        return Response(exposition(registry.collect()), media_type=_TEXT_FORMAT)

    async def healthy(_: Request) -> Response:
        return PlainTextResponse("healthy\n")

    async def ready(request: Request) -> Response:
        reason = status.why_not_ready
        if reason and not request.scope.get("is_trusted"):
            reason = "not ready"
        return PlainTextResponse(f"{reason or 'ready'}\n", 503 if reason else 200)

    return [Route("/metrics", metrics), Route("/-/healthy", healthy), Route("/-/ready", ready)]


def site_routes(
    site: Site, folder: Path, query_seconds: Callable[[], float]
) -> Sequence[BaseRoute]:
    queries = Queries(folder)

    def jobs(_: Request) -> Response:
        listing = site.listing(caught_up=True)
        return JSONResponse({"jobs": listing.jobs, "complete": listing.is_complete})

    async def query(request: Request) -> Response:
        # A form on another site can post to loopback, but not with this type.
        if request.headers.get("content-type", "").partition(";")[0] != "application/sql":
            raise HTTPException(415, "send the statement with Content-Type: application/sql")
        non_finite, sql = choice(request, "non_finite", ["null", "literal"]), b""
        async for chunk in request.stream():
            if len(sql := sql + chunk) > MAX_SQL_BYTES:
                raise HTTPException(413, f"a statement has at most {MAX_SQL_BYTES} bytes")
        content = await run_in_threadpool(answer, sql, non_finite)
        return Response(content, media_type="application/json")

    def answer(sql: bytes, non_finite: str) -> bytes:
        try:
            with queries.place():
                is_complete = site.ask_for_commit()
                content = queries.answer(sql, query_seconds(), non_finite)
        except QueryRefusedError as error:
            raise HTTPException(400, str(error)) from None
        except BusyError as error:
            raise HTTPException(503, str(error)) from None
        return b'{"complete": %b, %b' % (json.dumps(is_complete).encode(), content[1:])

    return [
        *list_routes(lambda: site.listing(caught_up=False)),
        Route("/api/v1/jobs", jobs),
        Route("/api/v1/query", query, methods=["POST"]),
    ]

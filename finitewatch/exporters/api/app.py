"""The HTTP routes that are not about a single job: status, the list of jobs, and queries."""

import asyncio
import json
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from prometheus_client import CollectorRegistry
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from finitewatch.exporters.job_finder import JobFinder
from finitewatch.exporters.job_list import JobListing
from finitewatch.exporters.prometheus.exposition import exposition
from finitewatch.exporters.requests import choice, filters, limit
from finitewatch.exporters.web.compare_page import compare_route
from finitewatch.exporters.web.list_page import Site, list_routes
from finitewatch.history.sql_process import MAX_SQL_BYTES, BusyError, Queries, QueryRefusedError

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_JOB_PATH = re.compile(r"/api/v1/jobs/(.+)/\w+", re.DOTALL)
_JOB_IN_QUERY = re.compile(r"/api/v1/job/(\w+)")
_PAST_JOBS, _RECURRING = 1000, 3


class Status(Protocol):
    @property
    def is_replaying(self) -> bool: ...

    @property
    def why_not_ready(self) -> str | None: ...


class AllJobs(Protocol):
    """The jobs of a standalone daemon, or of a whole cluster."""

    def listing(self, *, caught_up: bool, with_past: bool) -> JobListing: ...

    def ask_for_commit(self) -> bool:
        """Returns whether history holds every record that has been acknowledged so far."""


def requested_job(scope: Scope) -> str | None:
    if scope["path"] in ("/", "/ui/roofline"):
        return _query_job(scope)
    found = _JOB_PATH.fullmatch(scope["path"])
    return found[1] if found else None


def _query_job(scope: Scope) -> str | None:
    return QueryParams(scope["query_string"]).get("job")


def dispatch_by_job(job_app: ASGIApp, other_app: ASGIApp) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Browsers and proxies resolve an id such as `..` in a path, even if it is percent-encoded.
        if (found := _JOB_IN_QUERY.fullmatch(scope["path"])) and (job_id := _query_job(scope)):
            scope = {**scope, "path": f"/api/v1/jobs/{job_id}/{found[1]}"}
        await (other_app if requested_job(scope) is None else job_app)(scope, receive, send)

    return app


def status_routes(status: Status, registry: CollectorRegistry) -> Sequence[BaseRoute]:
    scraping = ThreadPoolExecutor(2, "scrape")  # slow requests may hold all of the usual threads

    async def metrics(_: Request) -> Response:
        return await asyncio.wrap_future(scraping.submit(scrape))

    def scrape() -> Response:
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


def all_jobs_routes(
    all_jobs: AllJobs, folder: Path, query_seconds: Callable[[], float], site: Callable[[], Site]
) -> Sequence[BaseRoute]:
    queries, finder = Queries(folder), JobFinder(all_jobs.listing, folder)

    def jobs(request: Request) -> Response:
        wanted = filters(request)
        most = limit(request, _PAST_JOBS if wanted.has_past else None)
        by_severity = choice(request, "sort", ["newest", "severity"]) == "severity"
        found = finder.find(wanted, caught_up=True)
        return JSONResponse(
            {
                "jobs": found.jobs(most, by_severity=by_severity),
                "total": found.total,
                "counts": found.counts(),
                "recurring": found.places(2, _RECURRING),
                "complete": found.current.is_complete,
            }
        )

    def nodes(request: Request) -> Response:
        most, found = limit(request, None), finder.find(filters(request, "7d"), caught_up=True)
        return JSONResponse(found.places(1, most) | {"complete": found.current.is_complete})

    async def query(request: Request) -> Response:
        # Against CSRF: a form on another site can post to loopback, but not with this type.
        if request.headers.get("content-type", "").partition(";")[0] != "application/sql":
            raise HTTPException(415, "send the statement with Content-Type: application/sql")
        non_finite, sql = choice(request, "non_finite", ["null", "literal"]), b""
        try:
            async for chunk in request.stream():
                if len(sql := sql + chunk) > MAX_SQL_BYTES:
                    raise HTTPException(413, f"a statement has at most {MAX_SQL_BYTES} bytes")
        except ClientDisconnect:
            raise HTTPException(400, "the statement is incomplete") from None
        is_abandoned = threading.Event()
        disconnect = asyncio.ensure_future(request.receive())  # nothing else follows the body
        disconnect.add_done_callback(lambda _: is_abandoned.set())
        try:
            content = await run_in_threadpool(answer, sql, non_finite, is_abandoned)
        finally:
            disconnect.cancel()
        return Response(content, media_type="application/json")

    def answer(sql: bytes, non_finite: str, is_abandoned: threading.Event) -> bytes:
        try:
            with queries.slot():
                is_complete = all_jobs.ask_for_commit()
                content = queries.answer(sql, query_seconds(), non_finite, is_abandoned)
        except QueryRefusedError as error:
            raise HTTPException(400, str(error)) from None
        except BusyError as error:
            raise HTTPException(503, str(error)) from None
        return b'{"complete": %b, %b' % (json.dumps(is_complete).encode(), content[1:])

    return [
        *list_routes(finder, site),
        compare_route(folder, lambda: site().catalog, all_jobs.ask_for_commit),
        Route("/api/v1/jobs", jobs),
        Route("/api/v1/nodes", nodes),
        Route("/api/v1/query", query, methods=["POST"]),
    ]

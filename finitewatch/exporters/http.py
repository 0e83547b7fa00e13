"""The HTTP routes. Each handler runs in a worker thread and reads only snapshots."""

import io
import json
from collections.abc import Callable
from datetime import UTC, datetime

import polars as pl
from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from finitewatch.analysis.jobs import job_report
from finitewatch.analysis.selection import By, Selection, SelectionError
from finitewatch.exporters.board import Board
from finitewatch.exporters.health import Health
from finitewatch.exporters.job_list import incident_report, list_incidents, list_jobs
from finitewatch.exporters.page.routes import page_routes
from finitewatch.exporters.prometheus import make_registry
from finitewatch.history.manifest import StoreError
from finitewatch.history.past import PastJob, Span
from finitewatch.history.sql_process import MAX_SQL_BYTES, BusyError, Queries, QueryRefusedError
from finitewatch.roofline.painter import MEDIA_TYPES, Painter, PaintError
from finitewatch.roofline.report import roofline_report
from finitewatch.stages.recent import SCHEMAS, records_of
from finitewatch.stages.state import Snapshot

_COMMIT_SECONDS = 10.0
_CATCH_UP_SECONDS = 2.0
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_NO_SCRIPTS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


class _AnyText(PathConvertor):
    regex = r"[\s\S]+"  # a job id may hold slashes and line breaks


def make_app(
    board: Board, health: Health, painter: Painter, query_seconds: Callable[[], float]
) -> Starlette:
    register_url_convertor("any_text", _AnyText())
    routes = _Routes(board, health, painter, query_seconds)
    return Starlette(
        routes=[
            *page_routes(board, health.store.folder),
            Route("/metrics", routes.metrics),
            Route("/-/healthy", routes.healthy),
            Route("/-/ready", routes.ready),
            Route("/api/v1/query", routes.query, methods=["POST"]),
            Route("/api/v1/jobs", routes.jobs),
            Route("/api/v1/jobs/{job_id:any_text}/roofline", routes.roofline),
            Route("/api/v1/jobs/{job_id:any_text}/metrics", routes.job_metrics),
            Route("/api/v1/jobs/{job_id:any_text}/records", routes.records),
            Route("/api/v1/jobs/{job_id:any_text}/incidents", routes.incidents),
        ],
        exception_handlers={HTTPException: _as_json, StoreError: _as_json},
    )


def _as_json(_: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return JSONResponse({"error": str(error)}, 500)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def _choice(request: Request, name: str, choices: list[str]) -> str:
    value = request.query_params.get(name, choices[0])
    if value not in choices:
        raise HTTPException(400, f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")
    return value


def _span(request: Request) -> Span | None:
    """A time without a zone is UTC."""
    ends = {}
    for name in request.query_params.keys() & {"since", "until"}:
        text = request.query_params[name]
        try:
            moment = datetime.fromisoformat(text)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (ValueError, OverflowError):
            raise HTTPException(400, f"{name} must be an ISO 8601 time, not {text!r:.60}") from None
        ends[f"{name}_ns"] = min(max(round(seconds * 1e6) * 1000, 0), Span().until_ns)
    span = Span(**ends)
    if span.since_ns > span.until_ns:
        raise HTTPException(400, "since is after until")
    return span if ends else None


class _Routes:
    def __init__(
        self, board: Board, health: Health, painter: Painter, query_seconds: Callable[[], float]
    ) -> None:
        self._board = board
        self._registry = make_registry(board, health)
        self._folder = health.store.folder
        self._queries, self._query_seconds = Queries(self._folder), query_seconds
        self._painter = painter

    def metrics(self, _: Request) -> Response:
        if self._board.is_replaying:
            # Counters are behind their last scraped values, which Prometheus would take for resets.
            return PlainTextResponse("replaying the journal\n", 503)
        return Response(generate_latest(self._registry), media_type=_TEXT_FORMAT)

    async def healthy(self, _: Request) -> Response:
        return PlainTextResponse("healthy\n")

    async def ready(self, request: Request) -> Response:
        reason = self._board.why_not_ready
        if reason and not request.scope.get("is_trusted"):
            reason = "not ready"
        return PlainTextResponse(f"{reason or 'ready'}\n", 503 if reason else 200)

    def jobs(self, _: Request) -> Response:
        return JSONResponse({"jobs": list_jobs(self._board.caught_up(_CATCH_UP_SECONDS))})

    def roofline(self, request: Request) -> Response:
        wanted = _choice(request, "format", ["json", *MEDIA_TYPES])
        snapshot, job_id = self._board.caught_up(_CATCH_UP_SECONDS), request.path_params["job_id"]
        if (span := _span(request)) is None and job_id in snapshot.jobs:
            report = roofline_report(snapshot, job_id)
        else:
            report = self._past(job_id, span).roofline(snapshot.catalog)
        if wanted == "json":
            return JSONResponse(report)
        try:
            picture = self._painter.paint(report, wanted)
        except PaintError as error:
            raise HTTPException(500, str(error)) from None
        return Response(picture, media_type=MEDIA_TYPES[wanted], headers=_NO_SCRIPTS)

    def job_metrics(self, request: Request) -> Response:
        by, asked = By(_choice(request, "by", [By.ALL, By.KERNEL])), request.query_params.getlist
        selection = Selection(by, asked("kernel"), metrics=asked("metric"))
        try:
            report = job_report(*self._job(request), selection)
        except SelectionError as error:
            raise HTTPException(400, str(error)) from None
        return JSONResponse(report | {"metrics": list(report["metrics"])})

    def records(self, request: Request) -> Response:
        which = _choice(request, "set", list(SCHEMAS))
        snapshot, job_id = self._job(request)
        frame = records_of(snapshot.recent[which], which, job_id, snapshot.jobs[job_id].first_ns)
        stream = io.BytesIO()
        frame.write_ipc_stream(stream, compat_level=pl.CompatLevel.oldest())
        return Response(stream.getvalue(), media_type="application/vnd.apache.arrow.stream")

    def incidents(self, request: Request) -> Response:
        snapshot, job_id = self._board.caught_up(_CATCH_UP_SECONDS), request.path_params["job_id"]
        if (span := _span(request)) is None and job_id in snapshot.jobs:
            return JSONResponse(list_incidents(snapshot, job_id))
        try:
            past = self._past(job_id, span)
        except HTTPException:
            if span or job_id not in snapshot.findings:
                raise
            # Memory keeps only an expired job's incidents, so it is the second choice.
            return JSONResponse(list_incidents(snapshot, job_id))
        return JSONResponse(incident_report(job_id, past.state, *past.findings()))

    async def query(self, request: Request) -> Response:
        # A form on another site can post to loopback, but not with this type.
        if request.headers.get("content-type", "").partition(";")[0] != "application/sql":
            raise HTTPException(415, "send the statement with Content-Type: application/sql")
        non_finite, sql = _choice(request, "non_finite", ["null", "literal"]), b""
        async for chunk in request.stream():
            if len(sql := sql + chunk) > MAX_SQL_BYTES:
                raise HTTPException(413, f"a statement has at most {MAX_SQL_BYTES} bytes")
        answer = await run_in_threadpool(self._answer, sql, non_finite)
        return Response(answer, media_type="application/json")

    def _answer(self, sql: bytes, non_finite: str) -> bytes:
        try:
            with self._queries.place():
                is_complete = self._board.ask_for_commit(_COMMIT_SECONDS)
                answer = self._queries.answer(sql, self._query_seconds(), non_finite)
        except QueryRefusedError as error:
            raise HTTPException(400, str(error)) from None
        except BusyError as error:
            raise HTTPException(503, str(error)) from None
        return b'{"complete": %b, %b' % (json.dumps(is_complete).encode(), answer[1:])

    def _past(self, job_id: str, span: Span | None) -> PastJob:
        self._board.ask_for_commit(_COMMIT_SECONDS)
        past = PastJob(self._folder, job_id, span)
        if not past.exists:
            raise HTTPException(404, f"there is no job {job_id!r:.200}, now or in history")
        return past

    def _job(self, request: Request) -> tuple[Snapshot, str]:
        snapshot = self._board.caught_up(_CATCH_UP_SECONDS)
        job_id = request.path_params["job_id"]
        if job_id not in snapshot.jobs:
            raise HTTPException(404, f"there is no job {job_id!r:.200}; it may have expired")
        return snapshot, job_id

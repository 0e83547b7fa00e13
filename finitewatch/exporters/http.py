"""The HTTP routes. Each handler runs in a worker thread and reads only snapshots."""

import io
from functools import partial
from urllib.parse import quote

import jinja2
import polars as pl
from prometheus_client import CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from finitewatch.analysis.jobs import job_report
from finitewatch.analysis.selection import By, Selection, SelectionError
from finitewatch.exporters.board import Board
from finitewatch.exporters.job_list import list_incidents, list_jobs
from finitewatch.packs.catalog import Catalog
from finitewatch.roofline.painter import MEDIA_TYPES, Painter, PaintError
from finitewatch.roofline.report import roofline_report
from finitewatch.stages.recent import SCHEMAS, records_of
from finitewatch.stages.state import Snapshot

_CATCH_UP_SECONDS = 2.0
_JOBS_ON_THE_PAGE = 200
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_NO_SCRIPTS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


class _AnyText(PathConvertor):
    regex = r"[\s\S]+"  # a job id may hold slashes and line breaks


def make_app(
    board: Board, catalog: Catalog, registry: CollectorRegistry, painter: Painter
) -> Starlette:
    register_url_convertor("any_text", _AnyText())
    routes = _Routes(board, catalog, registry, painter)
    return Starlette(
        routes=[
            Route("/", routes.index),
            Route("/metrics", routes.metrics),
            Route("/-/healthy", routes.healthy),
            Route("/-/ready", routes.ready),
            Route("/api/v1/jobs", routes.jobs),
            Route("/api/v1/jobs/{job_id:any_text}/roofline", routes.roofline),
            Route("/api/v1/jobs/{job_id:any_text}/metrics", routes.job_metrics),
            Route("/api/v1/jobs/{job_id:any_text}/records", routes.records),
            Route("/api/v1/jobs/{job_id:any_text}/incidents", routes.incidents),
        ],
        exception_handlers={HTTPException: _as_json},
    )


def _as_json(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def _choice(request: Request, name: str, choices: list[str]) -> str:
    value = request.query_params.get(name, choices[0])
    if value not in choices:
        raise HTTPException(400, f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")
    return value


class _Routes:
    def __init__(
        self, board: Board, catalog: Catalog, registry: CollectorRegistry, painter: Painter
    ) -> None:
        self._board = board
        self._catalog = catalog
        self._registry = registry
        self._painter = painter
        templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
        self._index = templates.get_template("index.html")

    def index(self, _: Request) -> Response:
        jobs = list_jobs(self._board.snapshot)
        page = self._index.render(jobs=jobs, shown=_JOBS_ON_THE_PAGE, quote=partial(quote, safe=""))
        return HTMLResponse(page, headers=_NO_SCRIPTS)

    def metrics(self, _: Request) -> Response:
        if self._board.is_replaying:
            # Counters are behind their last scraped values, which Prometheus would take for resets.
            return PlainTextResponse("replaying the journal\n", 503)
        return Response(generate_latest(self._registry), media_type=_TEXT_FORMAT)

    async def healthy(self, _: Request) -> Response:
        return PlainTextResponse("healthy\n")

    async def ready(self, _: Request) -> Response:
        reason = self._board.why_not_ready
        return PlainTextResponse(f"{reason or 'ready'}\n", 503 if reason else 200)

    def jobs(self, _: Request) -> Response:
        return JSONResponse({"jobs": list_jobs(self._board.caught_up(_CATCH_UP_SECONDS))})

    def roofline(self, request: Request) -> Response:
        wanted = _choice(request, "format", ["json", *MEDIA_TYPES])
        report = roofline_report(*self._job(request), self._catalog)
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
            report = job_report(*self._job(request), self._catalog, selection)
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
        return JSONResponse(list_incidents(*self._job(request, or_its_findings=True)))

    def _job(self, request: Request, *, or_its_findings: bool = False) -> tuple[Snapshot, str]:
        snapshot = self._board.caught_up(_CATCH_UP_SECONDS)
        job_id = request.path_params["job_id"]
        if job_id not in snapshot.jobs and not (or_its_findings and job_id in snapshot.findings):
            raise HTTPException(404, f"there is no job {job_id!r:.200}; it may have expired")
        return snapshot, job_id

"""The HTTP routes about a single job. They run in threads, and read snapshots and history."""

import io
from pathlib import Path

import polars as pl
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from finitewatch.exporters.gpu_evidence import names_a_gpu, with_gpu_evidence
from finitewatch.exporters.job_list import JobListing, list_incidents, list_jobs
from finitewatch.exporters.one_job import OneJob, find_job
from finitewatch.exporters.requests import choice, span
from finitewatch.exporters.snapshot_holder import SnapshotHolder
from finitewatch.exporters.web.job_page import job_page_routes
from finitewatch.history.gpus import GpuHistory
from finitewatch.history.past import Span
from finitewatch.reports.analysis.selection import By, Selection, SelectionError
from finitewatch.reports.roofline.drawing_process import MEDIA_TYPES, DrawingError, DrawingProcess
from finitewatch.stages.recent import SCHEMAS, records_of
from finitewatch.stages.state import Snapshot

_COMMIT_SECONDS = 10.0
_GPU_COMMIT_SECONDS = 2.0  # the incident matters more than the latest events of its GPU
_CATCH_UP_SECONDS = 10.0  # the first batch under AMD's panels takes seconds
_NO_SCRIPTS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


class _AnyText(PathConvertor):
    regex = r"[\s\S]+"  # a job id may hold slashes and line breaks


class JobRoutes:
    def __init__(self, snapshots: SnapshotHolder, folder: Path, drawer: DrawingProcess) -> None:
        self._snapshots, self._folder, self._drawer = snapshots, folder, drawer
        self._gpus = GpuHistory(folder)

    def routes(self) -> list[BaseRoute]:
        register_url_convertor("any_text", _AnyText())
        return [
            *job_page_routes(self._snapshots, self._folder, self._gpus),
            Route("/api/v1/jobs/{job_id:any_text}/roofline", self.roofline),
            Route("/api/v1/jobs/{job_id:any_text}/metrics", self.job_metrics),
            Route("/api/v1/jobs/{job_id:any_text}/records", self.records),
            Route("/api/v1/jobs/{job_id:any_text}/incidents", self.incidents),
        ]

    def listing(self, *, caught_up: bool, with_past: bool) -> JobListing:
        snapshot = self._latest() if caught_up else self._snapshots.recent()
        if with_past and self._snapshots.may_lack_expired_jobs:
            self.ask_for_commit()
        return JobListing(list_jobs(snapshot), self._snapshots.why_not_ready)

    def ask_for_commit(self) -> bool:
        return self._snapshots.ask_for_commit(_COMMIT_SECONDS)

    def roofline(self, request: Request) -> Response:
        wanted = choice(request, "format", ["json", *MEDIA_TYPES])
        report = self._find(request, span(request)).roofline()
        if wanted == "json":
            return JSONResponse(report)
        try:
            picture = self._drawer.draw(report, wanted)
        except DrawingError as error:
            raise HTTPException(500, str(error)) from None
        return Response(picture, media_type=MEDIA_TYPES[wanted], headers=_NO_SCRIPTS)

    def job_metrics(self, request: Request) -> Response:
        by, asked = By(choice(request, "by", [By.ALL, By.KERNEL])), request.query_params.getlist
        selection = Selection(by, asked("kernel"), metrics=asked("metric"))
        try:
            report = self._find(request, None).metrics(selection)
        except SelectionError as error:
            raise HTTPException(400, str(error)) from None
        return JSONResponse(report | {"metrics": list(report["metrics"])})

    def records(self, request: Request) -> Response:
        which = choice(request, "set", list(SCHEMAS))
        snapshot, job_id = self._latest(), request.path_params["job_id"]
        if job_id not in snapshot.jobs:
            raise HTTPException(404, f"there is no job {job_id!r:.200}; it may have expired")
        frame = records_of(snapshot.recent[which], which, job_id, snapshot.jobs[job_id].first_ns)
        stream = io.BytesIO()
        frame.write_ipc_stream(stream, compat_level=pl.CompatLevel.oldest())
        return Response(stream.getvalue(), media_type="application/vnd.apache.arrow.stream")

    def incidents(self, request: Request) -> Response:
        period, job_id = span(request), request.path_params["job_id"]
        try:
            report = self._find(request, period).incidents()
        except HTTPException:
            if period or job_id not in self._snapshots.snapshot.findings:
                raise
            # History comes first, since the snapshot keeps only an expired job's incidents.
            report = list_incidents(self._snapshots.snapshot, job_id)
        if names_a_gpu(report):
            self._snapshots.ask_for_commit(_GPU_COMMIT_SECONDS)
        return JSONResponse(with_gpu_evidence(report, self._gpus, self._snapshots.snapshot.at_ns))

    def _latest(self) -> Snapshot:
        return self._snapshots.caught_up(_CATCH_UP_SECONDS)

    def _find(self, request: Request, period: Span | None) -> OneJob:
        job_id = request.path_params["job_id"]
        if job := find_job(self._snapshots, self._latest(), self._folder, job_id, period):
            return job
        raise HTTPException(404, f"there is no job {job_id!r:.200}, now or in history")

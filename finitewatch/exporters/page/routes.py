"""The page is rendered here, and its script fetches it again to keep it live.

A job's id is a parameter and not part of the path, where a browser would resolve `..`.
"""

from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import polars as pl
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from finitewatch.exporters import explanation
from finitewatch.exporters.board import Board
from finitewatch.exporters.job_list import incident_report, list_incidents, list_jobs
from finitewatch.exporters.page.plot import plot_of
from finitewatch.exporters.page.rank_map import rank_map
from finitewatch.history.past import PastJob
from finitewatch.roofline import captions
from finitewatch.roofline.report import roofline_report
from finitewatch.stages.names import FIRST, JOB
from finitewatch.stages.state import Snapshot

_JOBS, _CAUSES = 500, 50
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'",
    "Cache-Control": "no-store",
}


def page_routes(board: Board, folder: Path) -> list[BaseRoute]:
    page = _Page(board, folder)
    return [
        Route("/", page.index),
        Route("/ui/roofline", page.roofline),
        Mount("/ui", StaticFiles(directory=Path(__file__).with_name("static"))),
    ]


class _Page:
    def __init__(self, board: Board, folder: Path) -> None:
        self._board, self._folder = board, folder
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals["explanation"] = explanation
        self._templates.filters |= {
            "counted": captions.counted,
            "shorten": captions.shorten,
            "printable": captions.printable,
            "number": "{:,}".format,
            "quoted": lambda text: quote(text, safe=""),
        }

    def index(self, request: Request) -> Response:
        snapshot, asked = self._board.snapshot, request.query_params
        if "job" in asked:
            return self._job(snapshot, asked["job"])
        jobs, wanted = sorted(list_jobs(snapshot), key=explanation.gravity), asked.get("find", "")
        found = [job for job in jobs if wanted.casefold() in job["job_id"].casefold()]
        return self._render(
            "jobs.html",
            tally=Counter(job["severity"] or "ok" for job in jobs),
            running=sum(job["state"] == "running" for job in jobs),
            wanted=wanted,
            jobs=found[:_JOBS],
            found=len(found),
            invalid=_invalid_values(snapshot),
        )

    def roofline(self, request: Request) -> Response:
        snapshot, job_id = self._board.snapshot, request.query_params.get("job", "")
        if job_id in snapshot.jobs:
            return JSONResponse(plot_of(roofline_report(snapshot, job_id)))
        if (past := PastJob(self._folder, job_id, None)).exists:
            return JSONResponse(plot_of(past.roofline(snapshot.catalog)))
        return JSONResponse({"error": "there is no such job"}, 404)

    def _job(self, snapshot: Snapshot, job_id: str) -> Response:
        job, findings = snapshot.jobs.get(job_id), snapshot.findings.get(job_id)
        if job is None and (past := PastJob(self._folder, job_id, None)).exists:
            report = incident_report(job_id, past.state, *past.findings())
        elif job or findings:
            report = list_incidents(snapshot, job_id)
        else:
            return self._render("unknown.html", 404, job_id=job_id)
        causes = snapshot.tables["causes"].filter(pl.col(JOB) == job_id)
        return self._render(
            "job.html",
            job_id=job_id,
            job=job,
            report=report,
            map=rank_map(findings.courses if findings else (), report["incidents"]),
            causes=causes.sort(-pl.col("count"), FIRST, "metric").head(_CAUSES).to_dicts(),
            more_causes=max(0, causes.height - _CAUSES),
        )

    def _render(self, name: str, status: int = 200, **values: Any) -> Response:
        page = self._templates.get_template(name).render(fault=self._board.why_not_ready, **values)
        return HTMLResponse(page, status, _HEADERS)


def _invalid_values(snapshot: Snapshot) -> dict[str, int]:
    """Of each job's counters, metrics and tensors."""
    counts = pl.concat(
        (snapshot.tables[name].select(JOB, "count") for name in ("invalid", "tensors")),
        how="vertical_relaxed",
    )
    return {job_id: int(count) for job_id, count in counts.group_by(JOB).sum().rows()}

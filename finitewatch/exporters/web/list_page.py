"""The front page: the jobs of a period, or the nodes and GPUs on which their faults began."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from finitewatch.exporters.job_finder import JobFinder
from finitewatch.exporters.requests import filters
from finitewatch.exporters.web.manual import manual_routes
from finitewatch.exporters.web.render import render
from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.protocol.endpoints import with_host
from finitewatch.reports.job_search import STATUSES, Filters
from finitewatch.storage import StoreError

_MAX_ROWS, _RECURRING = 500, 3
_DEFAULT_PERIOD, _ALL_TIME = "24h", "1970-01-01"
_PERIODS = {"1h": "Last hour", "24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days"}
_PERIODS |= {_ALL_TIME: "All history"}


@dataclass(frozen=True, slots=True)
class Site:
    endpoint: str | None  # None on a cluster's worker
    has_keys: bool
    catalog: Catalog


def list_routes(finder: JobFinder, site: Callable[[], Site]) -> list[BaseRoute]:
    def index(request: Request) -> Response:
        asked, fault = dict(request.query_params), None
        asked.pop("poll", None)
        try:
            wanted = filters(request, _DEFAULT_PERIOD)
        except HTTPException as error:
            return render("mistake.html", 400, mistake=error.detail)
        try:
            found = finder.find(wanted, caught_up=False)
        except StoreError as error:
            found = finder.find(replace(wanted, since=None, until=None), caught_up=False)
            fault = f"history is left out, because {error}"
        since, is_by_node = asked.get("since") or _DEFAULT_PERIOD, asked.get("by") == "node"
        endpoint = site().endpoint
        return render(
            "jobs.html",
            fault=found.current.fault or fault,
            asked=asked | {"since": since},
            link=lambda **changes: _link(asked | changes),
            link_to_job=_link_to_job,
            periods=_PERIODS if since in _PERIODS else {since: f"Since {since}"} | _PERIODS,
            all_time=_ALL_TIME,
            statuses=STATUSES,
            is_filtered=replace(wanted, since=None, until=None, find=wanted.find.strip())
            != Filters(),
            found=found,
            counts=found.counts(),
            is_by_node=is_by_node,
            places=found.places(1, _MAX_ROWS) if is_by_node else found.places(2, _RECURRING),
            jobs=[] if is_by_node else found.jobs(_MAX_ROWS, by_severity=True),
            endpoint=endpoint and with_host(endpoint, request.url.hostname or "HOST"),
            has_keys=site().has_keys,
        )

    static = StaticFiles(directory=Path(__file__).with_name("static"))
    return [Route("/", index), Mount("/ui", static), *manual_routes()]


def _link(parameters: dict[str, str | None]) -> str:
    return f"./?{urlencode({name: value for name, value in parameters.items() if value})}"


def _link_to_job(job: dict[str, Any]) -> str:
    """An id alone leads to the latest job that had it."""
    if not job["id_reused"]:
        return _link({"job": job["job_id"]})
    until = datetime.fromisoformat(job["last_seen"]) + timedelta(milliseconds=1)
    return _link({"job": job["job_id"], "since": job["first_seen"], "until": until.isoformat()})

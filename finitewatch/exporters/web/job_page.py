"""One job's page. The id is a query parameter, because a browser would resolve `..` in a path."""

from pathlib import Path
from urllib.parse import urlencode

import polars as pl
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from finitewatch.exporters.gpu_evidence import with_gpu_evidence
from finitewatch.exporters.one_job import find_job
from finitewatch.exporters.prometheus.labels import without_digest
from finitewatch.exporters.requests import span
from finitewatch.exporters.snapshot_holder import SnapshotHolder
from finitewatch.exporters.web.charts import layer_rows, lead_up_charts
from finitewatch.exporters.web.plot import plot_of
from finitewatch.exporters.web.render import render
from finitewatch.history.gpus import GpuHistory
from finitewatch.stages.column_names import FIRST, JOB

_MAX_CAUSES = 50


def job_page_routes(snapshots: SnapshotHolder, folder: Path, gpus: GpuHistory) -> list[BaseRoute]:
    def page(request: Request) -> Response:
        snapshot, asked = snapshots.recent(), request.query_params
        found = find_job(snapshots, snapshot, folder, job_id := asked["job"], span(request))
        if found is None:
            # A browser would log an error for each of the page's own requests.
            status = 200 if "poll" in asked else 404
            return render("unknown.html", status, job_id=job_id, words=without_digest(job_id))
        report = found.incidents()
        causes = [row | {"kernel": None} for row in report["invalid_values"]]
        if found.past is None:
            rows = snapshot.tables["causes"].filter(pl.col(JOB) == job_id)
            causes = rows.sort(-pl.col("count"), FIRST, "metric").head(_MAX_CAUSES + 1).to_dicts()
        return render(
            "job.html",
            fault=snapshots.why_not_ready,
            job_id=job_id,
            query=urlencode(
                {name: asked[name] for name in ("job", "since", "until") if name in asked}
            ),
            job=None if found.past else snapshot.jobs[job_id],
            report=with_gpu_evidence(report, gpus, snapshot.at_ns),
            lead_up_charts=lead_up_charts,
            layer_rows=layer_rows,
            map=found.rank_map(),
            causes=causes[:_MAX_CAUSES],
            has_more_causes=len(causes) > _MAX_CAUSES,
        )

    def roofline(request: Request) -> Response:
        job_id = request.query_params["job"]
        if found := find_job(snapshots, snapshots.snapshot, folder, job_id, span(request)):
            return JSONResponse(plot_of(found.roofline()))
        return JSONResponse({"error": "there is no such job"}, 404)

    return [Route("/", page), Route("/ui/roofline", roofline)]

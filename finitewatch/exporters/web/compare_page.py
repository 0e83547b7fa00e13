"""The page that compares two jobs. It reads history, since other workers may hold them."""

from collections.abc import Callable
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from finitewatch.exporters.web.render import render
from finitewatch.history.past import PastJob
from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.reports.comparison import words
from finitewatch.reports.comparison.changes import compare
from finitewatch.reports.comparison.runs import run_of_job


def compare_route(
    folder: Path, catalog: Callable[[], Catalog], commit: Callable[[], object]
) -> Route:
    def page(request: Request) -> Response:
        commit()
        runs = []
        for side in ("before", "after"):
            job_id = request.query_params.get(side, "")
            found = (
                PastJob(folder, each, None) for each in dict.fromkeys([job_id, job_id.strip()])
            )
            if (job := next((each for each in found if each.exists), None)) is None:
                mistake = f"There is no job “{job_id:.200}” to compare as “{side}”."
                return render("mistake.html", 404, mistake=mistake)
            runs.append(run_of_job(job.roofline(catalog()), job.facts()))
        return render("compare.html", report=compare(runs[0], runs[1]), words=words)

    return Route("/compare", page)

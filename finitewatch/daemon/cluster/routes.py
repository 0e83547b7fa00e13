"""The whole cluster's jobs, through any one of its workers."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from finitewatch.daemon.cluster.calls import Answer, Calls
from finitewatch.daemon.cluster.leases import Claim, Leases
from finitewatch.exporters.api.app import job_of
from finitewatch.exporters.api.job_routes import JobRoutes
from finitewatch.exporters.api.requests import app_of
from finitewatch.exporters.job_list import Listing
from finitewatch.journal.jetstream.layout import Layout
from finitewatch.journal.jetstream.link import LinkError


def partition_app(jobs: JobRoutes) -> ASGIApp:
    """What a holder answers to other workers. No request from outside reaches the first two."""

    def listing(request: Request) -> Response:
        return JSONResponse(asdict(jobs.listing(caught_up="caught_up" in request.query_params)))

    def commit(_: Request) -> Response:
        return JSONResponse(jobs.ask_for_commit())

    return app_of(Route("/-/jobs", listing), Route("/-/commit", commit), *jobs.routes())


class ClusterSite:
    def __init__(
        self, layout: Layout, leases: Leases, calls: Calls, claims: Callable[[], Sequence[Claim]]
    ) -> None:
        self._layout, self._leases, self._calls, self._claims = layout, leases, calls, claims
        self._all = range(layout.partitions)

    def listing(self, *, caught_up: bool) -> Listing:
        answers = self._ask(self._all, "/-/jobs", b"caught_up" * caught_up)
        parts = {n: json.loads(a.body) for n, a in answers.items() if a and a.status == 200}
        jobs = [job for part in parts.values() for job in part["jobs"]]
        jobs.sort(key=lambda job: job["first_seen"], reverse=True)
        if missing := [str(n) for n in self._all if n not in parts]:
            fault = f"the jobs of partition {', '.join(missing)} are missing, for lack of a worker"
            return Listing(jobs, fault, is_complete=False)
        return Listing(
            jobs, next((part["fault"] for part in parts.values() if part["fault"]), None)
        )

    def ask_for_commit(self) -> bool:
        return all(
            each and each.body == b"true" for each in self._ask(self._all, "/-/commit").values()
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Hands a request about one job on to the holder of its partition."""
        partition = self._layout.partition_of(job_of(scope) or "")
        response: Response = JSONResponse({"error": "Method Not Allowed"}, 405)
        if scope["method"] in ("GET", "HEAD"):
            asked = [partition], scope["path"], scope["query_string"]
            if answer := (await run_in_threadpool(self._ask, *asked))[partition]:
                response = Response(answer.body, answer.status, answer.headers)
            else:
                cause = f"the job's partition, {partition}, has no worker just now; try again"
                response = JSONResponse({"error": cause}, 503, {"Retry-After": "5"})
        await response(scope, receive, send)

    def _ask(
        self, partitions: Iterable[int], path: str, query: bytes = b""
    ) -> dict[int, Answer | None]:
        def ask(holders: dict[int, str | None]) -> dict[int, Answer | None]:
            return dict(zip(holders, self._calls.ask(holders.items(), path, query), strict=True))

        claims = self._claims()
        holders = {partition: claims[partition].holder for partition in partitions}
        answers = ask(holders)
        with suppress(LinkError):  # some may have moved since the last look
            now = {n: self._leases.claim(n).holder for n in holders if answers[n] is None}
            answers |= ask({n: holder for n, holder in now.items() if holder != holders[n]})
        return answers

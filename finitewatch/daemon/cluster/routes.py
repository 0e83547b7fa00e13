"""Lets any worker answer for all of the cluster's jobs, by asking the partitions' holders."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from finitewatch.daemon.cluster.forwarding import Reply, RequestForwarder
from finitewatch.daemon.cluster.leases import Claim, Leases
from finitewatch.exporters.api.app import requested_job
from finitewatch.exporters.api.job_routes import JobRoutes
from finitewatch.exporters.api.requests import build_app
from finitewatch.exporters.job_list import JobListing
from finitewatch.journal.jetstream.layout import Layout
from finitewatch.journal.jetstream.link import LinkError


def partition_app(jobs: JobRoutes) -> ASGIApp:
    """The routes for forwarded requests. Only workers can reach /-/jobs and /-/commit."""

    def listing(request: Request) -> Response:
        return JSONResponse(asdict(jobs.listing(caught_up="caught_up" in request.query_params)))

    def commit(_: Request) -> Response:
        return JSONResponse(jobs.ask_for_commit())

    return build_app(Route("/-/jobs", listing), Route("/-/commit", commit), *jobs.routes())


class ClusterJobs:
    def __init__(
        self,
        layout: Layout,
        leases: Leases,
        forwarder: RequestForwarder,
        claims: Callable[[], Sequence[Claim]],
    ) -> None:
        self._layout, self._leases, self._forwarder = layout, leases, forwarder
        self._claims, self._all = claims, range(layout.partitions)

    def listing(self, *, caught_up: bool) -> JobListing:
        replies = self._ask(self._all, "/-/jobs", b"caught_up" * caught_up)
        parts = {n: json.loads(r.body) for n, r in replies.items() if r and r.status == 200}
        jobs = [job for part in parts.values() for job in part["jobs"]]
        jobs.sort(key=lambda job: job["first_seen"], reverse=True)
        if missing := [str(n) for n in self._all if n not in parts]:
            fault = f"the jobs of partition {', '.join(missing)} are missing, for lack of a worker"
            return JobListing(jobs, fault, is_complete=False)
        return JobListing(jobs, next((p["fault"] for p in parts.values() if p["fault"]), None))

    def ask_for_commit(self) -> bool:
        replies = self._ask(self._all, "/-/commit").values()
        return all(reply and reply.body == b"true" for reply in replies)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Forwards a request about one job to the holder of the job's partition."""
        partition = self._layout.partition_of(requested_job(scope) or "")
        response: Response = JSONResponse({"error": "Method Not Allowed"}, 405)
        if scope["method"] in ("GET", "HEAD"):
            asked = [partition], scope["path"], scope["query_string"]
            if reply := (await run_in_threadpool(self._ask, *asked))[partition]:
                response = Response(reply.body, reply.status, reply.headers)
            else:
                cause = f"the job's partition, {partition}, has no worker just now; try again"
                response = JSONResponse({"error": cause}, 503, {"Retry-After": "5"})
        await response(scope, receive, send)

    def _ask(
        self, partitions: Iterable[int], path: str, query: bytes = b""
    ) -> dict[int, Reply | None]:
        def ask(holders: dict[int, str | None]) -> dict[int, Reply | None]:
            replies = self._forwarder.ask(holders.items(), path, query)
            return dict(zip(holders, replies, strict=True))

        claims = self._claims()
        holders = {partition: claims[partition].holder for partition in partitions}
        replies = ask(holders)
        with suppress(LinkError):  # a partition may have moved since the claims were read
            current = {n: self._leases.claim(n).holder for n in holders if replies[n] is None}
            replies |= ask({n: holder for n, holder in current.items() if holder != holders[n]})
        return replies

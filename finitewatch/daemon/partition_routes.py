"""Answers for the jobs of all partitions, by passing each request to the process that has them."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finitewatch.exporters.api.app import requested_job
from finitewatch.exporters.api.job_routes import JobRoutes
from finitewatch.exporters.job_list import JobListing
from finitewatch.exporters.requests import build_app
from finitewatch.journal.partitioning import partition_of

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes


def partition_app(jobs: JobRoutes) -> ASGIApp:
    """The routes for forwarded requests. Only the daemon itself can reach /-/jobs and /-/commit."""

    def listing(request: Request) -> Response:
        options = {name: name in request.query_params for name in ("caught_up", "with_past")}
        return JSONResponse(asdict(jobs.listing(**options)))

    def commit(_: Request) -> Response:
        return JSONResponse(jobs.ask_for_commit())

    return build_app(Route("/-/jobs", listing), Route("/-/commit", commit), *jobs.routes())


async def call_app(app: ASGIApp, path: str, query: bytes) -> Reply:
    sent: list[Message] = []

    async def receive() -> Message:
        return {"type": "http.request"}

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": path, "query_string": query, "headers": []}
    try:
        await app(scope, receive, send)
    except Exception:  # Starlette has answered 500
        _log.exception("a request for %r failed", path)
    headers = {key.decode(): value.decode("latin-1") for key, value in sent[0]["headers"]}
    return Reply(sent[0]["status"], headers, b"".join(part["body"] for part in sent[1:]))


class PartitionedJobs(ABC):
    def __init__(self, partitions: int) -> None:
        self._all = range(partitions)

    def listing(self, *, caught_up: bool, with_past: bool) -> JobListing:
        query = b"caught_up&" * caught_up + b"with_past" * with_past
        replies = self._ask(self._all, "/-/jobs", query)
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
        partition = partition_of(requested_job(scope) or "", len(self._all))
        response: Response = JSONResponse({"error": "Method Not Allowed"}, 405)
        if scope["method"] in ("GET", "HEAD"):
            asked = [partition], scope["path"], scope["query_string"]
            if reply := (await run_in_threadpool(self._ask, *asked))[partition]:
                response = Response(reply.body, reply.status, reply.headers)
            else:
                cause = f"the job's partition, {partition}, has no worker just now; try again"
                response = JSONResponse({"error": cause}, 503, {"Retry-After": "5"})
        await response(scope, receive, send)

    @abstractmethod
    def _ask(
        self, partitions: Iterable[int], path: str, query: bytes = b""
    ) -> dict[int, Reply | None]:
        """A partition that does not answer gives None."""

"""A daemon that is part of a cluster: a collector, a worker, or both."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from finitewatch.daemon.cluster.forwarding import RequestForwarder
from finitewatch.daemon.cluster.leases import Leases
from finitewatch.daemon.cluster.partitions import Partitions
from finitewatch.daemon.cluster.pointer import check_folder
from finitewatch.daemon.cluster.routes import ClusterJobs
from finitewatch.daemon.intake import Intake
from finitewatch.daemon.service import Service
from finitewatch.daemon.settings import Settings
from finitewatch.exporters.api.app import all_jobs_routes, dispatch_by_job, status_routes
from finitewatch.exporters.prometheus.families import Family, by_name
from finitewatch.exporters.prometheus.health import readiness
from finitewatch.exporters.requests import build_app
from finitewatch.journal.jetstream.layout import Buckets, Layout, set_up
from finitewatch.journal.jetstream.link import Link
from finitewatch.journal.jetstream.publisher import Publisher


class ClusterDaemon(Service, Collector):
    # A replaying partition omits its own series, so that the others can still be scraped.
    is_replaying = False

    def __init__(self, settings: Settings) -> None:
        self._intake: Intake | None = None
        self._publisher: Publisher | None = None
        self._partitions: Partitions | None = None
        self.status = self
        super().__init__(settings)
        self.endpoint = self._intake.endpoint if self._intake else None
        taking = f"taking records on {self.endpoint}, " if self.endpoint else ""
        data = f"data in {settings.config.data_dir}, " if self._partitions else ""
        cluster = settings.config.jetstream.name
        self.summary = f"{taking}serving {self.url}, {data}in the cluster {cluster}"

    def _own_alive_at(self) -> float:
        parts = (self._intake and self._intake.collector, self._partitions)
        return min((part.alive_at for part in parts if part), default=time.monotonic())

    @property
    def why_not_ready(self) -> str | None:
        return self._fault or (self._partitions.why_not_ready if self._partitions else None)

    @property
    def _fault(self) -> str | None:
        collector_fault = self._publisher.fault if self._publisher else None
        return collector_fault or (self._partitions.own_fault if self._partitions else None)

    def collect(self) -> Iterator[Family]:
        partition_families = self._partitions.collect() if self._partitions else ()
        return by_name([readiness(self._fault), *partition_families])

    def _apply_settings(self, settings: Settings) -> None:
        for part in (self._intake, self._partitions):
            if part:
                part.apply(settings)

    def _open(self, resources: ExitStack) -> ASGIApp:
        settings, config = self.settings, self.settings.config
        nats, layout = config.jetstream, Layout(config.jetstream.name, config.jetstream.partitions)
        link = Link(
            nats.servers,
            tls=settings.nats_tls,
            user=nats.user,
            password=lambda: self.settings.nats_password or "",
            credentials_file=nats.credentials_file,
        )
        resources.enter_context(closing(link))
        buckets = set_up(
            link,
            layout,
            replicas=nats.replicas,
            lease_seconds=nats.lease_seconds,
            stream_bytes=settings.for_a_partition().config.journal.max_bytes,
        )
        self._registry.register(self)
        self._threads.add_loop("nats", link.raise_when_closed)
        if config.role != "worker":
            self._publisher = publisher = Publisher(link, layout)
            self._intake = Intake(settings, [(publisher, publisher)], self.health, resources)
            self._threads.add_loop("collector", self._intake.collector.run)
            self._threads.add_loop("ticks", publisher.send_ticks)
        status = status_routes(self, self._registry)
        if config.role == "collector":
            return build_app(*status, Route("/{path:path}", _not_served, methods=["GET", "POST"]))
        jobs = self._open_worker(link, layout, buckets, resources)
        others = all_jobs_routes(jobs, config.data_dir, self._query_seconds, self._site)
        return dispatch_by_job(jobs, build_app(*status, *others))

    def _open_worker(
        self, link: Link, layout: Layout, buckets: Buckets, resources: ExitStack
    ) -> ClusterJobs:
        check_folder(self.settings.config.data_dir, link, layout, buckets)
        leases = Leases(link, layout, buckets)
        self._partitions = partitions = Partitions(
            link, layout, leases, self.settings, resources, self._fail
        )
        self._threads.add_loop("partitions", partitions.run)
        self._threads.add_loop("lease", partitions.keep_renewing_lease)
        forwarder = RequestForwarder(link, layout, leases.worker, partitions.app_for)
        return ClusterJobs(layout, leases, forwarder, lambda: partitions.claims)


def _not_served(_: Request) -> Response:
    raise HTTPException(404, "this is a collector, which keeps nothing; ask any worker")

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

from finitewatch.daemon.cluster.calls import Calls
from finitewatch.daemon.cluster.leases import Leases
from finitewatch.daemon.cluster.partitions import Partitions
from finitewatch.daemon.cluster.pointer import check_folder
from finitewatch.daemon.cluster.routes import ClusterSite
from finitewatch.daemon.intake import Intake
from finitewatch.daemon.service import Service
from finitewatch.daemon.settings import Settings
from finitewatch.exporters.api.app import by_job, site_routes, status_routes
from finitewatch.exporters.api.requests import app_of
from finitewatch.exporters.prometheus.families import Family
from finitewatch.exporters.prometheus.health import readiness
from finitewatch.journal.jetstream.layout import Buckets, Layout, set_up
from finitewatch.journal.jetstream.link import Link
from finitewatch.journal.jetstream.publisher import Publisher


class ClusterDaemon(Service, Collector):
    is_replaying = False  # a partition that is leaves its series out, and the others are scraped

    def __init__(self, settings: Settings) -> None:
        self._intake: Intake | None = None
        self._publisher: Publisher | None = None
        self._partitions: Partitions | None = None
        self.status = self
        super().__init__(settings)
        taking = f"taking records on {self._intake.endpoint}, " if self._intake else ""
        data = f"data in {settings.config.data_dir}, " if self._partitions else ""
        cluster = settings.config.jetstream.name
        self.doing = f"{taking}serving {self.url}, {data}in the cluster {cluster}"

    @property
    def alive_at(self) -> float:
        parts = (self._intake and self._intake.collector, self._partitions)
        return min((part.alive_at for part in parts if part), default=time.monotonic())

    @property
    def why_not_ready(self) -> str | None:
        return self._fault or (self._partitions.why_not_ready if self._partitions else None)

    @property
    def _fault(self) -> str | None:
        of_collector = self._publisher.fault if self._publisher else None
        return of_collector or (self._partitions.own_fault if self._partitions else None)

    def collect(self) -> Iterator[Family]:
        families: dict[str, Family] = {}
        of_partitions = self._partitions.collect() if self._partitions else ()
        for family in (readiness(self._fault), *of_partitions):
            first = families.get(family.name)
            families[family.name] = first.joined(family) if first else family
        return iter(families.values())

    def _follow(self, settings: Settings) -> None:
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
        self._crew.add_loop("nats", link.watch)
        if config.role != "worker":
            self._publisher = publisher = Publisher(link, layout)
            self._intake = Intake(settings, publisher, publisher, self.health, resources)
            self._crew.add_loop("collector", self._intake.collector.run)
            self._crew.add_loop("ticks", publisher.keep_time)
        own = status_routes(self, self._registry)
        if config.role == "collector":
            return app_of(*own, Route("/{path:path}", _ask_a_worker, methods=["GET", "POST"]))
        site = self._open_worker(link, layout, buckets, resources)
        return by_job(site, app_of(*own, *site_routes(site, config.data_dir, self._query_seconds)))

    def _open_worker(
        self, link: Link, layout: Layout, buckets: Buckets, resources: ExitStack
    ) -> ClusterSite:
        check_folder(self.settings.config.data_dir, link, layout, buckets)
        leases = Leases(link, layout, buckets)
        self._partitions = held = Partitions(
            link, layout, leases, self.settings, resources, self._fail
        )
        self._crew.add_loop("partitions", held.run)
        self._crew.add_loop("lease", held.keep_lease)
        calls = Calls(link, layout, leases.worker, held.app_of)
        return ClusterSite(layout, leases, calls, lambda: held.claims)


def _ask_a_worker(_: Request) -> Response:
    raise HTTPException(404, "this is a collector, which keeps nothing; ask any worker")

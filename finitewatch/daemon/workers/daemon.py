"""A daemon whose own process collects and serves HTTP, while its workers run the stages."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing
from typing import Any

from prometheus_client.registry import Collector
from starlette.types import ASGIApp

from finitewatch.daemon.data_folder import (
    lock_for_workers,
    open_folder,
    open_journal,
    store_folders,
)
from finitewatch.daemon.intake import Intake
from finitewatch.daemon.partition_routes import PartitionedJobs, Reply
from finitewatch.daemon.service import Service
from finitewatch.daemon.settings import Settings
from finitewatch.daemon.workers.messages import Reload, Start
from finitewatch.daemon.workers.process import WorkerProcess
from finitewatch.exporters.api.app import all_jobs_routes, dispatch_by_job, status_routes
from finitewatch.exporters.prometheus.families import Family, by_name
from finitewatch.exporters.prometheus.health import readiness
from finitewatch.exporters.requests import build_app
from finitewatch.history.manifest import NAME, Manifest, read_manifest

_ANSWER_SECONDS, _SCRAPE_SECONDS = 90.0, 8.0


class DaemonWithWorkers(Service, Collector):
    def __init__(self, settings: Settings) -> None:
        self._workers: list[WorkerProcess] = []
        self.status = self
        super().__init__(settings)
        self.endpoint = self._intake.endpoint
        self.summary = (
            f"taking records on {self.endpoint}, serving {self.url}, "
            f"data in {settings.config.data_dir}, with {len(self._workers)} workers"
        )

    @property
    def is_replaying(self) -> bool:
        return any(each.status.is_replaying for each in self._workers)

    @property
    def why_not_ready(self) -> str | None:
        return next(filter(None, (each.status.why_not_ready for each in self._workers)), None)

    def collect(self) -> Iterator[Family]:
        answers = _ask_all(self._workers, "/metrics", b"", _SCRAPE_SECONDS)
        return by_name(
            family
            for number, families in enumerate(answers)
            for family in families or [readiness("silent").with_label("partition", str(number))]
        )

    def _own_alive_at(self) -> float:
        return min(self._intake.collector.alive_at, *(w.status.alive_at for w in self._workers))

    def _apply_settings(self, settings: Settings) -> None:
        self._intake.apply(settings)
        for worker in self._workers:
            worker.apply(Reload(settings.for_a_partition().config, settings.catalog))

    def _open(self, resources: ExitStack) -> ASGIApp:
        settings, root = self.settings, self.settings.config.data_dir
        share, folders = settings.for_a_partition(), store_folders(open_folder(settings, resources))
        lock, starts = resources.enter_context(lock_for_workers(root)), []
        for number, folder in enumerate(folders):
            manifest = read_manifest(folder / NAME) or Manifest()
            journal = open_journal(folder, manifest, share, resources, is_read_here=False)
            self._workers.append(resources.enter_context(closing(WorkerProcess(journal, lock))))
            starts.append(
                Start(number, folder, journal.extent, Reload(share.config, share.catalog))
            )
        for worker, start in zip(self._workers, starts, strict=True):
            worker.start(start)
        for worker in self._workers:
            worker.wait_until_started()
        journals = [(worker, worker) for worker in self._workers]
        self._intake = Intake(settings, journals, self.health, resources)
        self._threads.add_loop("collector", self._intake.collector.run)
        for number, worker in enumerate(self._workers):
            self._threads.add(f"worker {number}", worker.listen, self._stop_workers)
        self._registry.register(self)
        jobs = _WorkersJobs(self._workers)
        others = all_jobs_routes(jobs, root, self._query_seconds, self._site)
        return dispatch_by_job(jobs, build_app(*status_routes(self, self._registry), *others))

    def _stop_workers(self) -> None:
        """All at once, so that they share the time that a shutdown may take."""
        for worker in self._workers:
            worker.stop()


class _WorkersJobs(PartitionedJobs):
    def __init__(self, workers: Sequence[WorkerProcess]) -> None:
        super().__init__(len(workers))
        self._workers = workers

    def _ask(
        self, partitions: Iterable[int], path: str, query: bytes = b""
    ) -> dict[int, Reply | None]:
        asked = {number: self._workers[number] for number in partitions}
        return dict(zip(asked, _ask_all(asked.values(), path, query, _ANSWER_SECONDS), strict=True))


def _ask_all(
    workers: Iterable[WorkerProcess], path: str, query: bytes, seconds: float
) -> list[Any]:
    asked = [worker.ask(path, query) for worker in workers]
    futures.wait(asked, seconds)
    return [None if each.cancel() else each.result() for each in asked]

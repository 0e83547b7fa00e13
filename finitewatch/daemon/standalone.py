"""A daemon that does everything itself, with its journal in local files."""

from contextlib import ExitStack, closing

from starlette.types import ASGIApp

from finitewatch.daemon.data_folder import open_folder, open_journal
from finitewatch.daemon.intake import Intake
from finitewatch.daemon.processing import DRAIN_SECONDS, Processing
from finitewatch.daemon.service import Service
from finitewatch.daemon.settings import Settings
from finitewatch.exporters.api.app import all_jobs_routes, dispatch_by_job, status_routes
from finitewatch.exporters.api.job_routes import JobRoutes
from finitewatch.exporters.prometheus.exporter import Exporter
from finitewatch.exporters.requests import build_app
from finitewatch.reports.roofline.drawing_process import DrawingProcess


class StandaloneDaemon(Service):
    endpoint: str

    def __init__(self, settings: Settings, *, is_temporary: bool = False) -> None:
        """A temporary daemon serves one job, and writes neither history nor rooflines."""
        self._keeps_history = not is_temporary
        self.rooflines_folder = settings.config.data_dir / "rooflines"
        super().__init__(settings)
        self.endpoint = self._intake.endpoint
        folder = settings.config.data_dir
        self.summary = f"taking records on {self.endpoint}, serving {self.url}, data in {folder}"

    def _own_alive_at(self) -> float:
        return min(self._intake.collector.alive_at, self._worker.alive_at)

    def _apply_settings(self, settings: Settings) -> None:
        self._worker.apply(settings)
        self._intake.apply(settings)
        self._journal.max_bytes = settings.config.journal.max_bytes

    def _open(self, resources: ExitStack) -> ASGIApp:
        settings, folder = self.settings, self.settings.config.data_dir
        store = open_folder(settings, resources)
        self._journal = journal = open_journal(
            folder, store.manifest, settings, resources, reserves_space=self._keeps_history
        )
        drawer = resources.enter_context(closing(DrawingProcess()))
        processing = Processing(
            journal, store, settings, drawer, resources, keeps_history=self._keeps_history
        )
        self._worker, self.snapshots = processing.worker, processing.snapshots
        self.status = self.snapshots
        journals, turns = [(journal, self.snapshots)], self._worker.turns
        self._intake = Intake(settings, journals, self.health, resources, turns)
        self._threads.add_loop("collector", self._intake.collector.run)
        processing.add_threads(self._threads, DRAIN_SECONDS)
        self._registry.register(Exporter(self.snapshots, store))
        jobs = JobRoutes(self.snapshots, folder, drawer)
        status = status_routes(self.snapshots, self._registry)
        others = all_jobs_routes(jobs, folder, self._query_seconds, self._site)
        return dispatch_by_job(build_app(*jobs.routes()), build_app(*status, *others))

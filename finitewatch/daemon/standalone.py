"""A daemon that does everything itself, with its journal in local files."""

import fcntl
import logging
from contextlib import ExitStack, closing
from pathlib import Path

from starlette.types import ASGIApp

from finitewatch.daemon.errors import StartError
from finitewatch.daemon.intake import Intake
from finitewatch.daemon.processing import Processing
from finitewatch.daemon.service import Service
from finitewatch.daemon.settings import Settings
from finitewatch.exporters.api.app import all_jobs_routes, dispatch_by_job, status_routes
from finitewatch.exporters.api.job_routes import JobRoutes
from finitewatch.exporters.api.requests import build_app
from finitewatch.exporters.prometheus.exporter import Exporter
from finitewatch.history.store import Store
from finitewatch.journal.local.files import FileJournal
from finitewatch.reports.roofline.drawing_process import DrawingProcess

_log = logging.getLogger(__name__)

_DRAIN_SECONDS = 10.0


class StandaloneDaemon(Service):
    def __init__(self, settings: Settings, *, is_temporary: bool = False) -> None:
        """A temporary daemon serves one job, and writes neither history nor rooflines."""
        self._keeps_history = not is_temporary
        self.rooflines_folder = settings.config.data_dir / "rooflines"
        super().__init__(settings)
        self.endpoint = self._intake.endpoint
        folder = settings.config.data_dir
        self.summary = f"taking records on {self.endpoint}, serving {self.url}, data in {folder}"

    @property
    def alive_at(self) -> float:
        return min(self._intake.collector.alive_at, self._worker.alive_at)

    def _apply_settings(self, settings: Settings) -> None:
        self._worker.settings = settings
        self._intake.apply(settings)
        self._journal.max_bytes = settings.config.journal.max_bytes

    def _open(self, resources: ExitStack) -> ASGIApp:
        settings, folder = self.settings, self.settings.config.data_dir
        folder.mkdir(parents=True, exist_ok=True)
        _lock(folder, resources)
        store = Store(folder)
        self._journal = journal = FileJournal(
            folder / "journal",
            committed=store.manifest.position,
            max_bytes=settings.config.journal.max_bytes,
            reserves_space=self._keeps_history,
        )
        resources.callback(journal.close)
        if journal.torn_bytes:
            _log.warning(
                "cut %d bytes of an unacknowledged entry off the journal", journal.torn_bytes
            )
        drawer = resources.enter_context(closing(DrawingProcess()))
        processing = Processing(
            journal, store, settings, drawer, resources, keeps_history=self._keeps_history
        )
        self._worker, self.snapshots = processing.worker, processing.snapshots
        self.status = self.snapshots
        self._intake = Intake(settings, journal, self.snapshots, self.health, resources)
        self._threads.add_loop("collector", self._intake.collector.run)
        processing.add_threads(self._threads, _DRAIN_SECONDS)
        self._registry.register(Exporter(self.snapshots, store))
        jobs = JobRoutes(self.snapshots, folder, drawer)
        status = status_routes(self.snapshots, self._registry)
        others = all_jobs_routes(jobs, folder, self._query_seconds)
        return dispatch_by_job(build_app(*jobs.routes()), build_app(*status, *others))


def _lock(folder: Path, resources: ExitStack) -> None:
    file = resources.enter_context((folder / "lock").open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartError(
            f"another finitewatch is using {folder}. Stop it, or choose another --data-dir."
        ) from None

"""The base class of all daemons: threads, an HTTP server, and settings that can be reloaded.

If a thread ends unexpectedly, `failed` is set. The caller must then leave the `with` block, which
stops the other threads.
"""

import logging
import socket
import threading
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Self

from prometheus_client import CollectorRegistry, ProcessCollector
from starlette.types import ASGIApp

from finitewatch.daemon.addresses import open_http
from finitewatch.daemon.errors import StartError
from finitewatch.daemon.http_server import HttpServer
from finitewatch.daemon.settings import Settings
from finitewatch.daemon.threads import ThreadGroup
from finitewatch.exporters.api.app import Status
from finitewatch.exporters.prometheus.health import Health
from finitewatch.exporters.web.list_page import Site
from finitewatch.journal.entry import JournalError
from finitewatch.protocol.endpoints import with_host
from finitewatch.storage import StoreError
from finitewatch.yaml_file import SettingsError

_log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 25.0


class Service(ABC):
    status: Status
    endpoint: str | None = None  # where it takes records, if it does
    summary: str  # the addresses and the data folder, for the log

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.failed = threading.Event()
        self.health = Health()
        if settings.config.journal.backend == "files":
            self.health.workers = settings.config.workers
        self._threads = ThreadGroup(self._fail)
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self.health)
        ProcessCollector(registry=self._registry)
        with ExitStack() as resources:
            try:
                app = self._open(resources)
            except (StoreError, JournalError) as error:
                raise StartError(str(error)) from None
            except OSError as error:
                folder = settings.config.data_dir
                raise StartError(f"cannot use the data folder {folder}: {error}") from None
            http_socket = resources.enter_context(open_http(settings.config.http))
            self._http = HttpServer(http_socket, settings, app, self.health.denials)
            resources.callback(self._http.close)
            self.url = self._http.url
            self.health.page_url = self._page_url
            self._threads.add("http", self._http.run, self._http.stop)
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        self._threads.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._threads.stop(_SHUTDOWN_SECONDS):
            self._resources.close()

    @property
    def alive_at(self) -> float:
        """The last time, on the monotonic clock, by which all threads had made progress."""
        return min(self._http.alive_at, self._own_alive_at())

    def apply(self, settings: Settings) -> None:
        """Applies all of the new settings, or raises SettingsError and applies none."""
        before, after = self.settings.restart_only(), settings.restart_only()
        if changed := [name for name in before if before[name] != after[name]]:
            raise SettingsError(f"only a restart can change {' or '.join(changed)}")
        self.settings = self._http.settings = settings
        self._apply_settings(settings)

    @abstractmethod
    def _own_alive_at(self) -> float:
        """`alive_at` for the threads that `_open` has added."""

    @abstractmethod
    def _open(self, resources: ExitStack) -> ASGIApp:
        """Adds threads to `_threads` and series to `_registry`, and returns the HTTP app."""

    @abstractmethod
    def _apply_settings(self, settings: Settings) -> None: ...

    def _fail(self, thread: str) -> None:
        _log.exception("the %s thread died, so the daemon stops", thread)
        self.failed.set()

    def _page_url(self) -> str:
        return self.settings.config.external_url or with_host(self.url, socket.gethostname())

    def _site(self) -> Site:
        return Site(self.endpoint, self.settings.keys is not None, self.settings.catalog)

    def _query_seconds(self) -> float:
        return self.settings.config.history.query_seconds

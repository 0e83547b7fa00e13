"""What a daemon is in any role: threads, an HTTP server, and settings that can be replaced.

If a thread ends before it is told to, `failed` is set and the owner closes the rest.
"""

import logging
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
from finitewatch.journal.entry import JournalError
from finitewatch.storage import StoreError
from finitewatch.yaml_file import SettingsError

_log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 25.0


class Service(ABC):
    status: Status
    doing: str  # for the log

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.failed = threading.Event()
        self.health = Health()
        self._crew = ThreadGroup(self._fail)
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
            listener = resources.enter_context(open_http(settings.config.http))
            self._web = HttpServer(listener, settings, app, self.health.denials)
            self.url = self._web.url
            self._crew.add("http", self._web.run, self._web.stop)
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        self._crew.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._crew.stop(_SHUTDOWN_SECONDS):
            self._resources.close()

    @property
    @abstractmethod
    def alive_at(self) -> float:
        """When the thread that has been quiet longest last moved."""

    def apply(self, settings: Settings) -> None:
        """All of them, or with a SettingsError, none."""
        before, after = self.settings.fixed(), settings.fixed()
        if changed := [name for name in before if before[name] != after[name]]:
            raise SettingsError(f"only a restart can change {' or '.join(changed)}")
        self.settings = self._web.settings = settings
        self._follow(settings)

    @abstractmethod
    def _open(self, resources: ExitStack) -> ASGIApp:
        """Adds its threads to the crew, and its series to the registry."""

    @abstractmethod
    def _follow(self, settings: Settings) -> None: ...

    def _fail(self, thread: str) -> None:
        _log.exception("the %s thread died, so the daemon stops", thread)
        self.failed.set()

    def _query_seconds(self) -> float:
        return self.settings.config.history.query_seconds

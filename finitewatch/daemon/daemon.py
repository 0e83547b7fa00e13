"""One daemon: a collector, a worker, a janitor, a roofline writer and an HTTP server.

Each is a thread. If one ends before it is told to, `failed` is set and the owner closes the rest.
"""

import fcntl
import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from finitewatch.collector.backlog import Backlog
from finitewatch.collector.collector import Collector
from finitewatch.daemon.addresses import open_gate, open_http
from finitewatch.daemon.errors import StartError
from finitewatch.daemon.janitor import Janitor
from finitewatch.daemon.settings import Settings
from finitewatch.daemon.suspect import Suspect
from finitewatch.daemon.web import Web
from finitewatch.daemon.worker import Worker
from finitewatch.exporters.health import Health
from finitewatch.exporters.roofline_files import RooflineFiles
from finitewatch.history.manifest import StoreError
from finitewatch.history.store import Store
from finitewatch.journal.entry import JournalError
from finitewatch.journal.files import FileJournal
from finitewatch.roofline.painter import Painter
from finitewatch.settings.yaml_file import SettingsError

_log = logging.getLogger(__name__)

_DRAIN_SECONDS = 10.0
_SHUTDOWN_SECONDS = 25.0
_ROOFLINE_POLL_SECONDS = 0.5


class Daemon:
    def __init__(self, settings: Settings, *, is_passing: bool = False) -> None:
        """One that `is_passing` lives for one job, and keeps neither history nor rooflines."""
        self._settings, self._is_passing = settings, is_passing
        self.failed = threading.Event()
        self.rooflines_folder = settings.config.data_dir / "rooflines"
        self._is_stopping = False
        self._stop_ingest, self._stop_janitor = threading.Event(), threading.Event()
        self._stop_rooflines = threading.Event()
        with ExitStack() as resources:
            try:
                self._open(resources)
            except (StoreError, JournalError) as error:
                raise StartError(str(error)) from None
            except OSError as error:
                folder = settings.config.data_dir
                raise StartError(f"cannot use the data folder {folder}: {error}") from None
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        self._threads = [
            self._spawn("collector", lambda: self._collector.run(self._stop_ingest)),
            self._spawn("worker", self._worker.run),
            self._spawn("janitor", lambda: self._janitor.run(self._stop_janitor)),
            self._spawn("rooflines", self._write_rooflines),
            self._spawn("http", self._web.run),
        ]
        return self

    def __exit__(self, *_: object) -> None:
        """Stops each thread after the one that feeds it, all within one deadline."""
        self._is_stopping, started = True, time.monotonic()
        self._stop_janitor.set()
        stops: tuple[Callable[[], None], ...] = (
            self._stop_ingest.set,
            lambda: self._worker.stop(started + _DRAIN_SECONDS),
            self._stop_janitor.set,
            self._stop_rooflines.set,
            self._web.stop,
        )
        for stop, thread in zip(stops, self._threads, strict=True):
            stop()
            thread.join(max(0.0, started + _SHUTDOWN_SECONDS - time.monotonic()))
        if stuck := [thread.name for thread in self._threads if thread.is_alive()]:
            _log.error("still busy at the shutdown deadline: %s", ", ".join(stuck))
        else:
            self._resources.close()

    @property
    def alive_at(self) -> float:
        return min(self._collector.alive_at, self._worker.alive_at)

    def apply(self, settings: Settings) -> None:
        """All of them, or with a SettingsError, none."""
        before, after = self._settings.fixed(), settings.fixed()
        if changed := [name for name in before if before[name] != after[name]]:
            raise SettingsError(f"only a restart can change {' or '.join(changed)}")
        self._settings = self._worker.settings = self._web.settings = settings
        self._gate.keys = settings.keys
        self._journal.max_bytes = settings.config.journal.max_bytes
        self._backlog.max_bytes = settings.config.journal.max_lag_bytes

    def _open(self, resources: ExitStack) -> None:
        settings, config = self._settings, self._settings.config
        folder = config.data_dir
        folder.mkdir(parents=True, exist_ok=True)
        _lock(folder, resources)
        store = Store(folder)
        self._journal = journal = FileJournal(
            folder / "journal",
            committed=store.manifest.position,
            max_bytes=config.journal.max_bytes,
            keeps_room=not self._is_passing,
        )
        resources.callback(journal.close)
        if journal.torn_bytes:
            _log.warning(
                "cut %d bytes of an unacknowledged entry off the journal", journal.torn_bytes
            )
        suspect = resources.enter_context(closing(Suspect(folder / "working-on")))
        self._worker = Worker(journal, store, suspect, settings, keeps=not self._is_passing)
        self.board = self._worker.board
        self._janitor = Janitor(store, self.board, lambda: self._settings.config.history)

        self._backlog = Backlog(config.journal.max_lag_bytes)
        self.health = Health(store, self._backlog)
        self._gate = open_gate(config.listen, settings.keys, self.health.denials)
        resources.callback(self._gate.close)
        self.endpoint = self._gate.endpoint
        self._collector = Collector(self._gate, self._backlog, journal, self.board, time.time_ns)

        painter = resources.enter_context(closing(Painter()))
        self._rooflines = RooflineFiles(
            self.rooflines_folder,
            self.board,
            painter,
            time.monotonic,
            lambda: self._settings.config.roofline,
        )
        listener = resources.enter_context(open_http(config.http))
        self._web = Web(listener, settings, self.board, self.health, painter)
        self.url = self._web.url

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
                if not self._is_stopping:
                    raise RuntimeError("it ended unasked")
            except BaseException:
                _log.exception("the %s thread died, so the daemon stops", name)
                self.failed.set()

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread

    def _write_rooflines(self) -> None:
        is_final = False
        while not is_final:
            is_final = self._stop_rooflines.wait(_ROOFLINE_POLL_SECONDS)
            if not (self._is_passing or self.board.is_replaying or self._journal.fault):
                self._rooflines.write_due(final=is_final)


def _lock(folder: Path, resources: ExitStack) -> None:
    file = resources.enter_context((folder / "lock").open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartError(
            f"another finitewatch is using {folder}. Stop it, or choose another --data-dir."
        ) from None

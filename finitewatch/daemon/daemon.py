"""One daemon: a collector, a worker, an HTTP server and a roofline writer, a thread each.

If one of them dies, `failed` is set and its owner is expected to close the rest.
"""

import fcntl
import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import uvicorn

from finitewatch.daemon.addresses import open_collector, open_http
from finitewatch.daemon.checkpoint import load_checkpoint
from finitewatch.daemon.config import Config
from finitewatch.daemon.errors import StartError
from finitewatch.daemon.worker import Worker
from finitewatch.exporters.board import Board
from finitewatch.exporters.http import make_app
from finitewatch.exporters.prometheus import make_registry
from finitewatch.exporters.roofline_files import RooflineFiles
from finitewatch.journal.files import FileJournal
from finitewatch.packs.catalog import Catalog
from finitewatch.roofline.painter import Painter
from finitewatch.stages.pipeline import Pipeline
from finitewatch.wire.endpoints import join_address

_log = logging.getLogger(__name__)

_DRAIN_SECONDS = 10.0
_SHUTDOWN_SECONDS = 25.0
_ROOFLINE_POLL_SECONDS = 0.5


class Daemon:
    def __init__(self, config: Config, catalog: Catalog, *, saves_rooflines: bool = True) -> None:
        self._saves_rooflines = saves_rooflines
        self.failed = threading.Event()
        self.rooflines_folder = config.data_dir / "rooflines"
        self._stop_ingest = threading.Event()
        self._stop_worker = threading.Event()
        self._stop_rooflines = threading.Event()
        self._drain_until = 0.0
        with ExitStack() as resources:
            try:
                self._open(config, catalog, resources)
            except OSError as error:
                raise StartError(f"cannot use the data folder {config.data_dir}: {error}") from None
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        self._threads = [
            self._spawn("collector", lambda: self._collector.run(self._stop_ingest)),
            self._spawn("worker", self._work),
            self._spawn("rooflines", self._write_rooflines),
            self._spawn("http", lambda: self._server.run([self._listener])),
        ]
        return self

    def __exit__(self, *_: object) -> None:
        """Stops each thread after the one that feeds it, all within one deadline."""
        started = time.monotonic()
        self._drain_until = started + _DRAIN_SECONDS
        stops: tuple[Callable[[], None], ...] = (
            self._stop_ingest.set,
            self._stop_worker.set,
            self._stop_rooflines.set,
            lambda: setattr(self._server, "should_exit", True),
        )
        for stop, thread in zip(stops, self._threads, strict=True):
            stop()
            thread.join(max(0.0, started + _SHUTDOWN_SECONDS - time.monotonic()))
        if stuck := [thread.name for thread in self._threads if thread.is_alive()]:
            _log.error("still busy at the shutdown deadline: %s", ", ".join(stuck))
        else:
            self._resources.close()

    def _open(self, config: Config, catalog: Catalog, resources: ExitStack) -> None:
        folder, policy = (
            config.data_dir,
            config.policy().for_cells(sum(panels.cells for panels in catalog.panels)),
        )
        folder.mkdir(parents=True, exist_ok=True)
        _lock(folder, resources)
        checkpoint = folder / "checkpoint.zip"
        state, position = load_checkpoint(checkpoint)
        journal = FileJournal(
            folder / "journal", committed=position, max_bytes=config.journal.max_bytes
        )
        resources.callback(journal.close)
        if journal.torn_bytes:
            _log.warning(
                "cut %d bytes of an unacknowledged entry off the journal", journal.torn_bytes
            )
        self.catalog = catalog
        pipeline = Pipeline(catalog, policy, state)
        self.board = Board(journal, pipeline.snapshot(), position)
        self._worker = Worker(journal, pipeline, self.board, checkpoint, config.journal)

        self._collector = open_collector(config.listen, journal)
        resources.callback(self._collector.close)
        self.endpoint = self._collector.endpoint
        self._listener = resources.enter_context(open_http(config.http))
        self.url = f"http://{join_address(*self._listener.getsockname()[:2])}"

        painter = Painter()
        resources.callback(painter.close)
        self._rooflines = RooflineFiles(
            self.rooflines_folder,
            self.board,
            catalog,
            painter,
            time.monotonic,
            interval_seconds=config.roofline.interval_seconds,
            keep_per_job=config.roofline.keep_per_job,
            max_bytes=config.roofline.max_bytes,
        )
        app = make_app(self.board, catalog, make_registry(self.board, catalog, policy), painter)
        self._server = uvicorn.Server(
            uvicorn.Config(
                app,
                log_config=None,
                log_level="warning",
                access_log=False,
                lifespan="off",
                timeout_graceful_shutdown=2,
            )
        )

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException:
                _log.exception("the %s thread died, so the daemon stops", name)
                self.failed.set()

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread

    def _work(self) -> None:
        self._worker.run(self._stop_worker)
        self._worker.drain(self._drain_until)

    def _write_rooflines(self) -> None:
        if not self._saves_rooflines:
            return
        while not self._stop_rooflines.wait(_ROOFLINE_POLL_SECONDS):
            if not self.board.is_replaying:
                self._rooflines.write_due()
        if not self.board.is_replaying:
            self._rooflines.write_due(final=True)


def _lock(folder: Path, resources: ExitStack) -> None:
    file = resources.enter_context((folder / "lock").open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartError(
            f"another finitewatch is using {folder}. Stop it, or choose another --data-dir."
        ) from None

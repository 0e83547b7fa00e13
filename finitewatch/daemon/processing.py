"""The side of a daemon behind one journal: a worker, a janitor and a writer of rooflines."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

from finitewatch.daemon.maintenance import HistoryMaintenance
from finitewatch.daemon.poison_entries import PoisonEntryTracker
from finitewatch.daemon.settings import Settings
from finitewatch.daemon.threads import ThreadGroup
from finitewatch.daemon.worker import Worker
from finitewatch.exporters.roofline_files import RooflineFiles
from finitewatch.history.store import Store
from finitewatch.journal.entry import JournalReader
from finitewatch.reports.roofline.drawing_process import DrawingProcess

_ROOFLINE_POLL_SECONDS = 0.5


class Processing:
    def __init__(
        self,
        journal: JournalReader,
        store: Store,
        settings: Settings,
        painter: DrawingProcess,
        resources: ExitStack,
        *,
        keeps: bool = True,
        holds_folder: Callable[[], bool] = lambda: True,
    ) -> None:
        suspect = resources.enter_context(closing(PoisonEntryTracker(store.folder / "working-on")))
        self.worker = worker = Worker(journal, store, suspect, settings, keeps=keeps)
        self.board, self._keeps, self._holds_folder = worker.board, keeps, holds_folder
        self._janitor = HistoryMaintenance(
            store, self.board, lambda: worker.settings.config.history, settings.sharers
        )
        self._rooflines = RooflineFiles(
            store.folder / "rooflines",
            self.board,
            painter,
            time.monotonic,
            lambda: worker.settings.config.roofline,
        )

    def join(self, crew: ThreadGroup, drain_seconds: float) -> None:
        crew.add_loop("janitor", self._janitor.run)
        crew.add("worker", self.worker.run, lambda: self.worker.stop(drain_seconds))
        crew.add_loop("rooflines", self._write_rooflines)

    def _write_rooflines(self, stop: threading.Event) -> None:
        is_final, board = False, self.board
        while not is_final:
            is_final = stop.wait(_ROOFLINE_POLL_SECONDS)
            is_current = self._holds_folder() and not (board.is_replaying or board.journal.fault)
            if self._keeps and is_current:
                self._rooflines.write_due(final=is_final)

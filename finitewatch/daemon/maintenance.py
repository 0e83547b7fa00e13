"""Applies retention and compaction to history, beside the worker."""

import logging
import os
import threading
import time
from collections.abc import Callable

from finitewatch.daemon.config import HistoryConfig
from finitewatch.exporters.snapshot_holder import SnapshotHolder
from finitewatch.history.maintenance import Compactor, UnreadableError, expired
from finitewatch.history.store import Store

_log = logging.getLogger(__name__)

_POLL_SECONDS, _IDLE_SECONDS = 0.5, 30.0
_SHARE_OF_DISK = 0.7  # the journal, and the room that a commit needs, are besides


class HistoryMaintenance:
    def __init__(
        self,
        store: Store,
        board: SnapshotHolder,
        config: Callable[[], HistoryConfig],
        sharers: int = 1,
    ) -> None:
        """`sharers` is how many stores have the file system between them."""
        self._share = _SHARE_OF_DISK / sharers
        self._store, self._board, self._config = store, board, config
        self._compactor = Compactor(store)

    def run(self, stop: threading.Event) -> None:
        """After each commit and each reload, and now and then as files grow old."""
        seen, due_at = None, 0.0
        while not stop.wait(_POLL_SECONDS):
            current = self._store.manifest, self._config()
            is_same = seen and all(old is new for old, new in zip(seen, current, strict=True))
            if is_same and time.monotonic() < due_at:
                continue
            seen, due_at = current, time.monotonic() + _IDLE_SECONDS
            try:
                self._tidy(current[1], stop)
            except (OSError, UnreadableError) as error:
                self._board.write_failures["compaction"] += 1
                _log.error("cannot tidy history: %s", error)

    def _tidy(self, config: HistoryConfig, stop: threading.Event) -> None:
        store, disk = self._store, os.statvfs(self._store.folder)
        room = int(disk.f_blocks * disk.f_frsize * self._share) or config.max_bytes
        retention = config.retention(min(config.max_bytes, room))
        if gone := [
            file for file in store.manifest.files if not (store.folder / file.path).exists()
        ]:
            _log.warning(
                "%d files of history have been removed, such as %s", len(gone), gone[0].path
            )
            store.exchange(gone)
        while not stop.is_set():
            if old := expired(store.manifest.files, retention, time.time_ns()):
                store.exchange(old)
            # Retention takes whole files, so none may be a large part of all.
            most = retention.max_bytes // 4
            if self._board.journal.fault or not self._compactor.compact_one(time.time_ns(), most):
                return

"""Feeds the journal to the stages, publishes their snapshots and commits their state."""

import logging
import threading
import time
from pathlib import Path

from finitewatch.daemon.checkpoint import save_checkpoint
from finitewatch.daemon.config import JournalConfig
from finitewatch.exporters.board import Board
from finitewatch.journal.files import FileJournal
from finitewatch.stages.pipeline import Pipeline

_log = logging.getLogger(__name__)

_ROUND_BYTES = 16 << 20
# A pass over the stages costs about the same for ten records as for ten thousand.
_ROUND_SECONDS = 0.2
_RETRY_SECONDS = 1.0


class Worker:
    def __init__(
        self,
        journal: FileJournal,
        pipeline: Pipeline,
        board: Board,
        checkpoint: Path,
        config: JournalConfig,
    ) -> None:
        self._journal = journal
        self._pipeline = pipeline
        self._board = board
        self._checkpoint = checkpoint
        self._config = config
        self._position = self._committed = board.position
        self._tried_at = time.monotonic()
        self._is_failing = False

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._journal.wait_past(self._position, _ROUND_SECONDS)
            started = time.monotonic()
            is_behind = self._step()
            if self._commit_is_due():
                self.commit()
            if not is_behind:
                stop.wait(started + _ROUND_SECONDS - time.monotonic())

    def drain(self, deadline: float) -> None:
        """What is left at the deadline is safe in the journal, for the next start."""
        while self._position < self._journal.end and time.monotonic() < deadline:
            self._step()
        self.commit()

    def commit(self) -> None:
        self._tried_at = time.monotonic()
        try:
            save_checkpoint(self._checkpoint, self._pipeline.state, self._position)
            self._committed = self._position
            self._journal.release(self._position)
        except OSError as error:
            self._board.write_failures["checkpoint"] += 1
            if not self._is_failing:
                _log.error("cannot write %s, so the journal grows: %s", self._checkpoint, error)
            self._is_failing = True
        else:
            self._is_failing = False

    def _step(self) -> bool:
        """Whether it left behind some of what was there when it began."""
        end = self._journal.end
        entries, self._position = self._journal.read(self._position, _ROUND_BYTES)
        if entries:
            for notice in self._pipeline.advance(entries):
                _log.warning("job %r: %s", notice.job_id, notice.text)
            self._board.publish(self._pipeline.snapshot(), self._position)
        return self._position < end

    def _commit_is_due(self) -> bool:
        waited = time.monotonic() - self._tried_at
        uncommitted = self._position - self._committed
        if uncommitted >= min(self._config.max_bytes // 4, 1 << 30):
            return not self._is_failing or waited >= _RETRY_SECONDS
        return uncommitted > 0 and waited >= self._config.checkpoint_seconds

"""Feeds the journal to the stages, publishes their snapshots and commits what they have made."""

import logging
import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from finitewatch.daemon.checkpoint_file import committed_state, encode_state
from finitewatch.daemon.poison_entries import PoisonEntryTracker
from finitewatch.daemon.settings import Settings
from finitewatch.exporters.snapshot_holder import SnapshotHolder
from finitewatch.history.store import Store
from finitewatch.history.writer import HistoryWriter
from finitewatch.journal.entry import EntryKind, JournalReader
from finitewatch.stages.notices import Notice
from finitewatch.stages.pipeline import Output, Pipeline
from finitewatch.stages.state import State

_log = logging.getLogger(__name__)

_ROUND_BYTES = 16 << 20
# A pass over the stages costs about the same for ten records as for ten thousand.
_ROUND_SECONDS = 0.2
_RETRY_SECONDS = 1.0
_ASKED_SECONDS = 0.5  # between two commits that readers ask for


class _AbandonedError(BaseException):
    """Leaves a pass half done, so nothing may be committed after it."""


class Worker:
    def __init__(
        self,
        journal: JournalReader,
        store: Store,
        suspect: PoisonEntryTracker,
        settings: Settings,
        *,
        keeps: bool,
    ) -> None:
        self.settings = self._applied = settings  # another thread may replace the first
        self.alive_at = self._tried_at = time.monotonic()
        self._journal, self._store, self._suspect = journal, store, suspect
        self._archive = HistoryWriter(store, self._wait_for_disk) if keeps else None
        self._position, self._at_ns = store.manifest.position, store.manifest.at_ns
        self._stop, self._deadline = threading.Event(), math.inf
        self._pipeline = self._new_pipeline(committed_state(store.folder, store.manifest))
        self.board = SnapshotHolder(journal, self._pipeline.snapshot(), self._position)

    def run(self) -> None:
        """What is left at the deadline is safe in the journal, for the next start."""
        with suppress(_AbandonedError):
            while not self._stop.is_set():
                self._journal.wait_past(self._position, _ROUND_SECONDS)
                started = time.monotonic()
                self._follow_settings()
                is_behind = self._step()
                if self._commit_is_due():
                    self._commit()
                if not is_behind:
                    self._stop.wait(started + _ROUND_SECONDS - time.monotonic())
            while self._position < self._journal.end and time.monotonic() < self._deadline:
                self._step()
            self._commit()

    def stop(self, drain_seconds: float) -> None:
        self._deadline = time.monotonic() + drain_seconds
        self._stop.set()

    def _new_pipeline(self, state: State) -> Pipeline:
        settings = self._applied
        pipeline = Pipeline(settings.catalog, settings.policy, state)
        if self._archive:
            self._archive.only_invalid = settings.config.history.records == "invalid"
            self._archive.add(pipeline.snapshot())
        return pipeline

    def _follow_settings(self) -> None:
        """A commit first, so that a replay does not use the new packs for the old entries."""
        if self.settings is not self._applied:
            self._commit()
            self._applied = self.settings
            self._pipeline = self._new_pipeline(self._pipeline.state)
            self.board.publish(self._pipeline.snapshot(), self._position)

    def _step(self) -> bool:
        """Whether it left behind some of what was there when it began."""
        self.alive_at, end, start = time.monotonic(), self._journal.end, self._position
        entries, behind = self._journal.read(start, _ROUND_BYTES, self._suspect.limit(start))
        if not entries:
            return False
        is_convicted = self._suspect.is_convicted(start, behind)
        if is_convicted:
            _log.error("the journal's entry at %d has ended the daemon three times", start)
            why = "the daemon died on them three times"
            notices = self._route(self._pipeline.skip(entries[-1], why))
        else:
            with self._suspect.working_on(start, behind):
                notices = self._route(self._pipeline.advance(entries))
        for entry in entries:
            if entry.kind is EntryKind.DAMAGED:
                _log.error(
                    "the journal is damaged after %d; %d records are lost", start, entry.rows
                )
        self._position, self._at_ns = behind, entries[-1].at_ns
        self.board.publish(self._pipeline.snapshot(), behind)
        _tell(notices)
        if is_convicted or self._suspect.wants_commit(behind):
            self._commit()
        return behind < end

    def _route(self, outputs: Iterable[Output]) -> list[Notice]:
        """Gives the pipeline's outputs to history, and returns those that are for the log."""
        notices = []
        for output in outputs:
            if isinstance(output, Notice):
                notices.append(output)
            elif self._archive:
                self._archive.add(output)
        return notices

    def _commit(self) -> None:
        """Counts, incidents, marks, history's files and the position: all of them, or none."""
        self._tried_at, state, archive = time.monotonic(), self._pipeline.state, self._archive
        try:
            with self._suspect.working_on(self._store.manifest.position, self._position):
                if archive:
                    archive.write_all()
                encoded = encode_state(state)
            files = archive.written if archive else []
            self._store.commit(self._position, state.next_record, encoded, files, self._at_ns)
        except OSError as error:
            self._failed(error)
            return
        files.clear()
        self._journal.release(self._position)
        if self.board.commit_fault:
            _log.info("commits work again")
        self.board.note_commit(self._position)

    def _failed(self, error: OSError) -> None:
        self.board.write_failures["commit"] += 1
        fault = f"cannot commit to {self._store.folder}: {error.strerror or error}"
        if not self.board.commit_fault:
            _log.error("%s; the journal keeps what came since the last commit", fault)
        self.board.commit_fault = fault

    def _wait_for_disk(self, error: OSError) -> None:
        self._failed(error)
        self.alive_at = time.monotonic()
        with self._suspect.excused():
            if self._stop.wait(_RETRY_SECONDS):
                raise _AbandonedError

    def _commit_is_due(self) -> bool:
        waited, config = time.monotonic() - self._tried_at, self._applied.config.journal
        committed = self._store.manifest.position
        uncommitted = self._journal.bytes_between(committed, self._position)
        if self.board.commit_fault or (self._journal.fault and uncommitted):
            return waited >= _RETRY_SECONDS  # a commit lets the journal free its space
        if committed < self.board.asked_position <= self._position:
            return waited >= _ASKED_SECONDS
        is_much = uncommitted >= min(config.max_bytes // 4, 1 << 30)
        return is_much or (uncommitted > 0 and waited >= config.checkpoint_seconds)


def _tell(notices: list[Notice]) -> None:
    """Incidents have a template of their own, so that other warnings cannot use up their rate."""
    for notice in notices:
        fields = {"job_id": notice.job_id}
        if notice.cause == "incident":
            _log.warning("job %r has a %s", notice.job_id, notice.text, extra=fields)
        else:
            _log.warning("job %r: %s", notice.job_id, notice.text, extra=fields)

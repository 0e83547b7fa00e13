"""Passes the latest snapshot and the progress of commits to other threads, and their wishes back.

The worker pauses between passes, to make them large. Whoever waits for it ends the pause.

With many kernels a whole snapshot is slow to make. A scrape therefore asks only for a preview,
which has the latest counts and incidents, but older sums by kernel.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping

from finitewatch.journal.entry import JournalReader
from finitewatch.reports.gpu_health import Json
from finitewatch.stages.state import Snapshot

_RECENT_SECONDS = 0.2
_GIVE_WAY_SECONDS = 0.02
_OVERLOADED_SECONDS, _WATCHED_SECONDS = 10.0, 2.0


class SnapshotHolder:
    def __init__(self, journal: JournalReader, snapshot: Snapshot, position: int) -> None:
        self.journal = journal
        self.write_failures = Counter({"commit": 0, "compaction": 0, "roofline": 0})
        self.commit_fault: str | None = None
        self.suspect_gpus: Mapping[str, Json] = {}  # read from history, by the maintenance thread
        self.committed_ns = snapshot.at_ns
        self.position = position  # the stages have processed the journal up to here
        self.wanted_position = 0  # a reader is waiting for a snapshot up to this position
        self.wanted_preview_position = 0
        self.requested_position = 0  # a reader is waiting for a commit up to this position
        self.on_progress: Callable[[], object] = int
        self.is_needed, self.is_idle = threading.Event(), threading.Event()  # of the worker
        self.is_idle.set()
        self._hurried_at = self._scraped_at = -math.inf
        self._committed_position = position
        self._committed_evictions = snapshot.counts.get("jobs:evicted", 0)
        self._replay_until = journal.end
        self._changed = threading.Condition()
        self.publish(snapshot, position)

    @property
    def is_replaying(self) -> bool:
        return self.published_position < self._replay_until

    @property
    def why_not_ready(self) -> str | None:
        replaying = "replaying the journal" if self.is_replaying else None
        return self.journal.fault or self.commit_fault or replaying

    @property
    def may_lack_expired_jobs(self) -> bool:
        """Whether history may lack the end of a job that has left the snapshot."""
        snapshot = self.snapshot
        uncommitted_seconds = (snapshot.at_ns - self.committed_ns) / 1e9
        has_evicted = snapshot.counts.get("jobs:evicted", 0) > self._committed_evictions
        return has_evicted or uncommitted_seconds >= snapshot.policy.expire_after_seconds - 1

    def has_room_for(self, job_id: str) -> bool:
        return (jobs := self.only_room_for) is None or job_id in jobs

    def note_processed(self, position: int) -> None:
        self.position = position
        self.on_progress()

    @property
    def is_overloaded(self) -> bool:
        """Whether senders have lately had to wait for the stages."""
        return time.monotonic() - self._hurried_at < _OVERLOADED_SECONDS

    @property
    def is_watched(self) -> bool:
        """Whether a scrape has just come, so that another may follow."""
        return time.monotonic() - self._scraped_at < _WATCHED_SECONDS

    def give_way(self) -> None:
        """For a thread that runs Python for long. Holding the GIL would halve the stages' speed."""
        self.is_idle.wait(_GIVE_WAY_SECONDS)

    def hurry(self) -> None:
        self._hurried_at = time.monotonic()
        self.is_needed.set()

    def publish(self, snapshot: Snapshot, position: int) -> None:
        with self._changed:
            self.snapshot = snapshot
            self.published_position: int = position  # the snapshot covers the journal up to here
            self.publish_preview(snapshot, position)

    def publish_preview(self, preview: Snapshot, position: int) -> None:
        jobs = preview.jobs.values()
        is_full = len(jobs) >= preview.policy.max_jobs and all(j.running_senders for j in jobs)
        with self._changed:
            self.preview, self.preview_position = preview, position
            self.only_room_for = frozenset(preview.jobs) if is_full else None
            self.on_progress()
            self._changed.notify_all()

    def note_commit(self, position: int, at_ns: int) -> None:
        with self._changed:
            self._committed_position, self.committed_ns = position, at_ns
            self.commit_fault = None
            if self.published_position <= position:
                self._committed_evictions = self.snapshot.counts.get("jobs:evicted", 0)
            self._changed.notify_all()

    def caught_up(self, timeout_seconds: float) -> Snapshot:
        """Waits for a snapshot with every acknowledged record. On timeout, returns the latest."""
        return self._snapshot_up_to(self.journal.latest() or 0, timeout_seconds)

    def recent(self) -> Snapshot:
        """Like `caught_up`, for a reader that would rather be quick. It never asks a server."""
        return self._snapshot_up_to(self.journal.end, _RECENT_SECONDS)

    def ask_for_preview(self) -> Callable[[], Snapshot]:
        """Returns a function that waits for the preview, at most until shortly after this call."""
        self._scraped_at = asked_at = time.monotonic()
        with self._changed:
            if self.preview_position < (end := self.journal.end):
                self.wanted_preview_position = max(self.wanted_preview_position, end)
                self.is_needed.set()

        def wait() -> Snapshot:
            with self._changed:
                seconds = asked_at + _RECENT_SECONDS - time.monotonic()
                self._changed.wait_for(lambda: self.preview_position >= end, seconds)
                return self.preview

        return wait

    def ask_for_commit(self, timeout_seconds: float) -> bool:
        """Returns whether history holds every record that has been acknowledged so far."""
        if (end := self.journal.latest()) is None:
            return False
        with self._changed:
            self.requested_position = max(self.requested_position, end)
            self.is_needed.set()
            self._changed.wait_for(
                lambda: self._committed_position >= end or self.commit_fault, timeout_seconds
            )
            return self._committed_position >= end

    def _snapshot_up_to(self, end: int, timeout_seconds: float) -> Snapshot:
        with self._changed:
            if self.published_position < end:
                self.wanted_position = max(self.wanted_position, end)
                self.is_needed.set()
                self._changed.wait_for(lambda: self.published_position >= end, timeout_seconds)
            return self.snapshot

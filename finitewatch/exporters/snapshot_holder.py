"""Where the stages leave their latest snapshot for the exporters."""

import threading
from collections import Counter

from finitewatch.journal.entry import JournalReader
from finitewatch.stages.state import Snapshot


class SnapshotHolder:
    def __init__(self, journal: JournalReader, snapshot: Snapshot, position: int) -> None:
        self.journal = journal
        self.write_failures = Counter({"commit": 0, "compaction": 0, "roofline": 0})
        self.commit_fault: str | None = None
        self.committed_ns = snapshot.at_ns
        self.asked_position = 0  # up to which a reader waits for a commit
        self._committed_position = position
        self._replay_until = journal.end
        self._changed = threading.Condition()
        self.publish(snapshot, position)

    @property
    def is_replaying(self) -> bool:
        return self.position < self._replay_until

    @property
    def why_not_ready(self) -> str | None:
        replaying = "replaying the journal" if self.is_replaying else None
        return self.journal.fault or self.commit_fault or replaying

    def has_room_for(self, job_id: str) -> bool:
        return not self._is_full or job_id in self.snapshot.jobs

    def publish(self, snapshot: Snapshot, position: int) -> None:
        jobs = snapshot.jobs.values()
        is_full = len(jobs) >= snapshot.policy.max_jobs and all(j.running_senders for j in jobs)
        with self._changed:
            self.snapshot, self._is_full = snapshot, is_full
            self.position: int = position  # of the journal, up to which the snapshot is complete
            self._changed.notify_all()

    def note_commit(self, position: int) -> None:
        with self._changed:
            self._committed_position, self.committed_ns = position, self.snapshot.at_ns
            self.commit_fault = None
            self._changed.notify_all()

    def caught_up(self, timeout_seconds: float) -> Snapshot:
        """A snapshot with all that has been acknowledged so far, if one comes in time."""
        end = self.journal.latest() or 0
        with self._changed:
            self._changed.wait_for(lambda: self.position >= end, timeout_seconds)
            return self.snapshot

    def ask_for_commit(self, timeout_seconds: float) -> bool:
        """Whether history has all that has been acknowledged so far."""
        if (end := self.journal.latest()) is None:
            return False
        with self._changed:
            self.asked_position = max(self.asked_position, end)
            self._changed.wait_for(
                lambda: self._committed_position >= end or self.commit_fault, timeout_seconds
            )
            return self._committed_position >= end

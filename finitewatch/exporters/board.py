"""Where the stages leave their latest snapshot for the exporters."""

import threading
from collections import Counter
from typing import Protocol

from finitewatch.stages.state import Snapshot


class JournalStatus(Protocol):
    end: int
    fault: str | None
    torn_bytes: int

    @property
    def size_bytes(self) -> int: ...


class Board:
    def __init__(self, journal: JournalStatus, snapshot: Snapshot, position: int) -> None:
        self.journal = journal
        self.snapshot = snapshot
        self.position = position  # of the journal, up to which the snapshot is complete
        self.write_failures = Counter({"checkpoint": 0, "roofline": 0})
        self._replay_until = journal.end
        self._changed = threading.Condition()

    @property
    def is_replaying(self) -> bool:
        return self.position < self._replay_until

    @property
    def why_not_ready(self) -> str | None:
        return "replaying the journal" if self.is_replaying else self.journal.fault

    def publish(self, snapshot: Snapshot, position: int) -> None:
        with self._changed:
            self.snapshot, self.position = snapshot, position
            self._changed.notify_all()

    def caught_up(self, timeout_seconds: float) -> Snapshot:
        """A snapshot with all that has been acknowledged so far, if one comes in time."""
        end = self.journal.end
        with self._changed:
            self._changed.wait_for(lambda: self.position >= end, timeout_seconds)
            return self.snapshot

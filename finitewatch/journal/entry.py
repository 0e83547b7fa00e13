"""What the journal holds. An entry's time of arrival is the only time that stages see."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol


class EntryKind(IntEnum):
    TICK = 0  # nothing arrived, but time passed
    MESSAGE = 1
    REFUSAL = 2  # with envelope and source, if they could be read
    DAMAGED = 3  # never written: stands in for what failed its checksum


@dataclass(frozen=True, slots=True)
class Entry:
    kind: EntryKind
    at_ns: int
    rows: int = 0
    envelope: bytes = b""
    source: bytes = b""
    body: bytes = b""  # the batch, or the reason for a refusal


class JournalError(Exception):
    """The entries are not durable, so their senders must get no answer."""


class JournalWriter(Protocol):
    end: int  # the position behind all that is durable

    def append(self, entries: list[Entry]) -> None:
        """Return once the entries are durable, or raise JournalError."""

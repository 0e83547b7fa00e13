"""What the journal holds. An entry's time of arrival is the only time that stages see."""

from collections.abc import Collection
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


class PartlyWrittenError(JournalError):
    """Only some of the entries are not durable, and trying again at once would not help."""

    def __init__(self, failed: Collection[int]) -> None:
        super().__init__(f"{len(failed)} entries were not written")
        self.failed = failed  # their places in the list


class JournalWriter(Protocol):
    end: int  # the position behind all that is durable

    def append(self, entries: list[Entry]) -> None:
        """Return once the entries are durable, or raise JournalError."""


class JournalReader(Protocol):
    """A position is a number that rises with each entry. Its unit is the journal's own."""

    end: int  # the position behind all that is known to be durable
    fault: str | None
    torn_bytes: int

    @property
    def size_bytes(self) -> int: ...

    @property
    def free_bytes(self) -> int:
        """On the data folder's file system."""

    def latest(self) -> int | None:
        """`end`, with all that has been acknowledged by now, if known. Any thread may ask."""

    def bytes_between(self, start: int, end: int) -> int: ...

    def wait_past(self, position: int, timeout_seconds: float) -> None: ...

    def read(
        self, position: int, max_bytes: int, until: int | None = None
    ) -> tuple[list[Entry], int]:
        """Entries that begin from `position` to before `until`, and the position behind them."""

    def release(self, committed: int) -> None:
        """Nothing before `committed` will be read again."""

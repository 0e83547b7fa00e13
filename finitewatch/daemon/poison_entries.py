"""Finds the journal entry that kills the process, so that it is not replayed for ever.

A small file says which stretch of the journal is being processed or written out. It is not
synced: it has to outlive the process, not the machine. After one death there, the stretch is tried
again. After two each entry is tried and committed alone. One that then dies is set aside.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MARK = struct.Struct("<4sQQQ")  # magic, start, end, and the deaths there so far
_MAGIC = b"FWS1"
_DEATHS_TO_SPLIT, _DEATHS_TO_GIVE_UP = 2, 3


class PoisonEntryTracker:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        found = os.pread(self._descriptor, _MARK.size, 0).ljust(_MARK.size, b"\0")
        magic, start, end, deaths = _MARK.unpack(found)
        self.start: int = start if magic == _MAGIC else 0
        self.end: int = end if magic == _MAGIC else 0
        self._deaths = deaths + 1
        self._current = (0, 0, 0)

    def limit(self, position: int) -> int | None:
        """Where the entries that are taken at once must begin before."""
        if position >= self.end:
            return None
        if position < self.start:
            return self.start
        return position + 1 if self._deaths >= _DEATHS_TO_SPLIT else self.end

    def wants_commit(self, position: int) -> bool:
        is_split = self._deaths >= _DEATHS_TO_SPLIT and self.start < position <= self.end
        return is_split or position in (self.start, self.end)

    def is_convicted(self, start: int, end: int) -> bool:
        return (start, end) == (self.start, self.end) and self._deaths >= _DEATHS_TO_GIVE_UP

    @contextmanager
    def working_on(self, start: int, end: int) -> Iterator[None]:
        """An exception that is not the disk's leaves the mark, since the process ends with it."""
        self._current = start, end, self._deaths if self.start <= start < self.end else 0
        self._write(*self._current)
        try:
            yield
        except OSError:
            self._clear()
            raise
        self._clear()

    @contextmanager
    def excused(self) -> Iterator[None]:
        """A death while waiting for the disk is no entry's fault."""
        self._write(0, 0, 0)
        yield
        self._write(*self._current)

    def close(self) -> None:
        os.close(self._descriptor)

    def _clear(self) -> None:
        self._current = (0, 0, 0)
        self._write(*self._current)

    def _write(self, start: int, end: int, deaths: int) -> None:
        with suppress(OSError):
            os.pwrite(self._descriptor, _MARK.pack(_MAGIC, start, end, deaths), 0)

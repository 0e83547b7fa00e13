"""The journal as local files, for one writing thread and one reading thread.

A position counts bytes since the journal began. Each segment file is named for the position at
which it starts, and an entry never spans two. Readers see only what has been synced.
"""

import bisect
import contextlib
import os
import threading
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from finitewatch.journal.entry import Entry, EntryKind, JournalError
from finitewatch.journal.local import codec
from finitewatch.storage import sync_folder, uncache

_SUFFIX = ".journal"
_SEGMENT_BYTES = 64 << 20
_UNCACHED_BYTES = 2 << 20  # evicted in multiples of this, so the last page stays cached
_SMALL_PART_BYTES = 16 << 10
_RESERVE_BYTES = 512 << 20


class FileJournal:
    def __init__(
        self,
        folder: Path,
        *,
        committed: int = 0,
        max_bytes: int = 4 << 30,
        reserves_space: bool = True,
    ) -> None:
        """`committed` is the position up to which a commit already holds the results.

        `reserves_space` keeps disk space free for commits, since only a commit shrinks the journal.
        """
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.max_bytes, self._reserves_space = max_bytes, reserves_space
        self._changed = threading.Condition()
        self._starts = sorted(int(p.stem) for p in folder.glob(f"*{_SUFFIX}") if p.stem.isdigit())
        self._descriptor: int | None = None
        self._committed = committed
        self.torn_bytes = 0
        self._check_versions()
        self.end = max(committed, self._truncate_torn_tail())
        self.fault: str | None = None  # why the last append failed

    @property
    def size_bytes(self) -> int:
        with self._changed:
            return self.end - self._starts[0] if self._starts else 0

    @property
    def free_bytes(self) -> int:
        return self._free_and_reserved_bytes()[0]

    def append(self, entries: list[Entry]) -> None:
        parts = [part for entry in entries for part in codec.encode(entry)]
        try:
            if self.end - self._committed >= self.max_bytes:
                raise JournalError("the journal has reached journal.max_bytes")
            free, reserve = self._free_and_reserved_bytes()
            if free < reserve:
                raise JournalError(
                    f"the disk is full: {free} bytes are free, and {reserve} must be"
                )
            self._write(parts)
        except (OSError, JournalError) as error:
            self.fault = f"cannot append to {self._folder}: {error}"
            self._remove_segments_if_committed()
            raise JournalError(self.fault) from error
        with self._changed:
            self.fault = None
            self.end += sum(map(len, parts))
            self._changed.notify_all()

    def wait_past(self, position: int, timeout_seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.end > position, timeout_seconds)

    def latest(self) -> int:
        return self.end

    def bytes_between(self, start: int, end: int) -> int:
        return end - start

    def read(
        self, position: int, max_bytes: int, until: int | None = None
    ) -> tuple[list[Entry], int]:
        with self._changed:
            starts, end = list(self._starts), self.end
        if position >= end:
            return [], position
        index = bisect.bisect_right(starts, position)
        limit = starts[index] if index < len(starts) else end
        if index == 0:  # someone removed a segment that was still needed
            return [Entry(EntryKind.DAMAGED, 0)], limit
        start = starts[index - 1]
        entries: list[Entry] = []
        offset = position - start
        with self._path(start).open("rb") as file:
            while start + offset < min(limit, position + max_bytes, until or limit):
                cut_short = [Entry(EntryKind.DAMAGED, 0)], limit - start
                found, offset = codec.read_entry(file, offset, limit - start) or cut_short
                entries += found
            uncache(file.fileno(), offset - offset % _UNCACHED_BYTES or 1)  # never reread
        return entries, start + offset

    def release(self, committed: int) -> None:
        """Remove the segments that end at or before `committed`."""
        with self._changed:
            self._committed = committed
            count = max(0, bisect.bisect_right(self._starts, committed) - 1)
            finished, self._starts = (self._starts[:count], self._starts[count:])
        self._remove_segments(finished)

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)

    def _path(self, start: int) -> Path:
        return self._folder / f"{start:020d}{_SUFFIX}"

    def _free_and_reserved_bytes(self) -> tuple[int, int]:
        try:
            disk = os.statvfs(self._folder)
        except OSError:
            return 0, 0  # the write will say why
        reserve = min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 8) * self._reserves_space
        return disk.f_bavail * disk.f_frsize, reserve

    def _remove_segments_if_committed(self) -> None:
        """Frees space after a failed append. Unlike `release`, this removes the last segment."""
        with self._changed:
            if self._committed < self.end:
                return
            finished, self._starts = self._starts, []
        self.close()
        self._remove_segments(finished)

    def _remove_segments(self, starts: list[int]) -> None:
        for start in starts:
            with contextlib.suppress(OSError):
                self._path(start).unlink()

    def _check_versions(self) -> None:
        for start in self._starts:
            with self._path(start).open("rb") as file:
                if (version := codec.version_of(file)) > codec.VERSION:
                    raise JournalError(
                        f"{self._path(start)} has format version {version}, and this finitewatch "
                        f"reads version {codec.VERSION}. Upgrade it, or choose another --data-dir."
                    )

    def _write(self, parts: list[bytes]) -> None:
        with self._changed:
            start = self._starts[-1] if self._starts else 0
        if self._descriptor is None or self.end - start >= min(_SEGMENT_BYTES, self.max_bytes // 8):
            self._descriptor, start = self._new_segment(), self.end
        try:
            offset = self.end - start
            for part in _coalesce(parts):
                rest = memoryview(part)
                while rest:
                    written = os.pwrite(self._descriptor, rest, offset)
                    rest, offset = rest[written:], offset + written
            os.fdatasync(self._descriptor)
        except OSError:
            # After a failed sync the file's pages cannot be trusted, so start a new segment.
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self.end - start)
            self.close()
            raise

    def _new_segment(self) -> int:
        self.close()
        descriptor = os.open(self._path(self.end), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        with self._changed:
            if self.end not in self._starts[-1:]:
                self._starts.append(self.end)
        try:
            sync_folder(self._folder)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def _truncate_torn_tail(self) -> int:
        """An entry that a crash cut short was never acknowledged, and its sender still has it."""
        if not self._starts:
            return 0
        start = self._starts[-1]
        with self._path(start).open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            offset = min(max(0, self._committed - start), size)
            while found := codec.read_entry(file, offset, size):
                offset = found[1]
            self.torn_bytes = size - offset
            file.truncate(offset)
            os.fsync(file.fileno())
        return start + offset


def _coalesce(parts: list[bytes]) -> Iterator[bytes]:
    """Joins small parts so that they share a write. Large parts are not copied."""
    for is_small, run in groupby(parts, lambda part: len(part) < _SMALL_PART_BYTES):
        group = list(run)
        yield from [b"".join(group)] if is_small else group

"""Which files of a watched folder have been sent, kept across restarts.

The file is JSON Lines: {"format_version": 1}, then an Entry on each line. The last line for a path
wins. Lines are only appended, except by `compact`. A last line that a crash cut short is ignored.
"""

import fcntl
import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

from finitewatch.files.readers.errors import ReadError
from finitewatch.storage import write_atomically

FORMAT_VERSION = 1
_NAME = ".finitewatch-sent"


class Stamp(NamedTuple):
    """Identifies a file's content cheaply: a rename keeps the stamp, and any write changes it."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True, slots=True)
class Entry:
    path: str  # within the folder
    stamp: Stamp
    sha256: str
    sender: str
    skipped: int  # records that were sent before the file grew
    records: int  # including the skipped ones
    is_done: bool


class SentFiles:
    def __init__(self, folder: Path) -> None:
        self._folder, self.path = folder, _list_path(folder)
        self._appended = 0
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = self.path.with_name(f"{self.path.name}.lock").open("a")
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._lock.close()
                raise ReadError(f"{folder}: another `send --watch` is watching it") from None
            except OSError:
                pass  # some cluster file systems have no locks
            self.entries = self._read()
            self._by_stamp = {entry.stamp: entry for entry in self.entries.values()}
        except OSError as error:
            raise self._write_error(error) from None

    def renamed_from(self, stamp: Stamp) -> Entry | None:
        return self._by_stamp.get(stamp)

    def record(self, entry: Entry) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(_line(asdict(entry)))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise self._write_error(error) from None
        self.entries[entry.path] = self._by_stamp[entry.stamp] = entry
        self._appended += 1

    @property
    def needs_compacting(self) -> bool:
        return self._appended > max(1000, len(self.entries))

    def compact(self, present: set[Stamp]) -> None:
        """Forgets the files that are gone, unless they are `present` under another name."""
        self.entries = {
            path: entry
            for path, entry in self.entries.items()
            if (self._folder / path).exists() or entry.stamp in present
        }
        self._by_stamp = {entry.stamp: entry for entry in self.entries.values()}
        lines = [{"format_version": FORMAT_VERSION}, *map(asdict, self.entries.values())]
        try:
            write_atomically(self.path, b"".join(map(_line, lines)))
        except OSError as error:
            raise self._write_error(error) from None
        self._appended = 0

    def close(self) -> None:
        self._lock.close()

    def _read(self) -> dict[str, Entry]:
        entries = {}
        *lines, _torn = (self.path.read_bytes() if self.path.exists() else b"").split(b"\n")
        for number, line in enumerate(lines, 1):
            try:
                fields = json.loads(line)
                if number > 1:
                    entry = Entry(**fields | {"stamp": Stamp(*fields["stamp"])})
                    entries[entry.path] = entry
                elif fields["format_version"] != FORMAT_VERSION:
                    raise ReadError(
                        f"{self.path} has format version {fields['format_version']}, and this "
                        f"finitewatch reads version {FORMAT_VERSION}. Upgrade it."
                    )
            except (ValueError, KeyError, TypeError):
                raise ReadError(
                    f"{self.path}:{number}: the line is damaged. Without it, one file is sent "
                    "again; without the whole list, all are."
                ) from None
        return entries

    def _write_error(self, error: OSError) -> "SentFilesError":
        return SentFilesError(f"{self.path}: cannot keep the list of sent files: {error.strerror}")


class SentFilesError(Exception):
    """Going on without the list would send files twice."""


def _line(fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _list_path(folder: Path) -> Path:
    """The list is in the watched folder, so that they move together, unless that is read-only."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    digest = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
    outside = state / "finitewatch-sent" / digest
    return outside if outside.exists() or not os.access(folder, os.W_OK) else folder / _NAME

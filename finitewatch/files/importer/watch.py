"""Finds the files of a folder that are finished and not yet sent, and sends each once."""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from finitewatch.files.importer.delivery import Delivery, KeepWaiting, RefusalError
from finitewatch.files.importer.sent_files import Entry, SentFiles, Stamp
from finitewatch.files.importer.spool import Spool
from finitewatch.files.importer.writers import being_written
from finitewatch.files.readers.amd import rocprof_compute
from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.folders import capture_in_file, captures_among, walk
from finitewatch.protocol.source import Source

_NO_NEWLINE_FACTOR = 5  # a file whose last line has no newline waits this many settling times


@dataclass(frozen=True, slots=True)
class Outcome:
    path: Path
    records: int = 0
    source: Source | None = None  # if it was sent
    remarks: tuple[str, ...] = ()


@dataclass(slots=True)
class _Candidate:
    stamps: tuple[Stamp, ...]  # the file's, then those of the files that are read with it
    ready_at: float
    has_waited: bool = False
    is_bad: bool = False


class FolderWatch:
    def __init__(
        self, folder: Path, job_id: str, endpoint: str, context: ReadContext, settle_seconds: float
    ) -> None:
        self._folder, self.job_id, self._endpoint = folder, job_id, endpoint
        self._context, self._settle_seconds = context, settle_seconds
        self._candidates: dict[Path, _Candidate] = {}
        self._sent = SentFiles(folder)
        self._compact()

    def poll(self, now: float, keep_waiting: KeepWaiting) -> Iterator[Outcome]:
        """Raises UnansweredError when `keep_waiting` is false. A later poll resumes there."""
        if self._sent.needs_compacting:
            self._compact()
        before, self._candidates, due = self._candidates, {}, {}
        for path, files, stamps in self._captures():
            if self._is_sent(path, stamps[0]):
                continue
            candidate = before.get(path)
            if candidate is None or candidate.stamps != stamps:
                candidate = _Candidate(stamps, now + self._settle_seconds)
            self._candidates[path] = candidate
            if candidate.ready_at <= now and not candidate.is_bad:
                due[path] = files
        busy = being_written({file for files in due.values() for file in files})
        for path in sorted(due, key=lambda each: self._candidates[each].stamps[0].modified_ns):
            if busy.isdisjoint(due[path]) and (outcome := self._try_send(path, now, keep_waiting)):
                yield outcome

    def close(self) -> None:
        self._sent.close()

    def _compact(self) -> None:
        self._sent.compact({stamps[0] for _, _, stamps in self._captures()})

    def _captures(self) -> Iterator[tuple[Path, list[Path], tuple[Stamp, ...]]]:
        for folder, files in walk(self._folder):
            captures = captures_among(files)
            for path in self._without_repeats(folder, list(captures)):
                with suppress(OSError):  # the file has just been moved
                    together = [path, *captures[path]]
                    yield path, together, tuple(map(Stamp.of, together))

    def _without_repeats(self, folder: Path, files: list[Path]) -> list[Path]:
        """Keeps either rocprof-compute's pass files or their join, pmc_perf.csv, but never both.

        Some releases write the join only later, and their pass files are held back for it.
        """
        passes = set(filter(rocprof_compute.is_pass, files))
        if not passes:
            return files
        joined = set(filter(rocprof_compute.is_joined, files))
        if any(self._key(file) in self._sent.entries for file in passes):
            return [file for file in files if file not in joined]
        is_to_be_joined = (folder / "perfmon").is_dir() and not any(
            file.name.startswith("results_") for file in passes
        )
        return [file for file in files if file not in passes or not (joined or is_to_be_joined)]

    def _key(self, path: Path) -> str:
        return str(path.relative_to(self._folder))

    def _is_sent(self, path: Path, stamp: Stamp) -> bool:
        entry = self._sent.entries.get(self._key(path))
        if (entry is None or entry.stamp != stamp) and (old := self._sent.renamed_from(stamp)):
            entry = replace(old, path=self._key(path))
            self._sent.record(entry)
        return entry is not None and entry.stamp == stamp and entry.is_done

    def _try_send(self, path: Path, now: float, keep_waiting: KeepWaiting) -> Outcome | None:
        candidate = self._candidates[path]
        try:
            return self._send(path, candidate, now, keep_waiting)
        except FileNotFoundError:
            return None
        except (ReadError, RefusalError, OSError) as error:
            candidate.is_bad = True  # until the file changes
            cause = str(error) if isinstance(error, ReadError) else f"{path}: {error}"
            return Outcome(path, remarks=(f"not sent: {cause}",))

    def _send(
        self, path: Path, candidate: _Candidate, now: float, keep_waiting: KeepWaiting
    ) -> Outcome | None:
        entry = self._entry(path, candidate.stamps[0])
        if entry.is_done:
            self._sent.record(entry)
            return None
        context = replace(self._context, remarks=[], missing_newline=[])
        with Spool() as spool:
            spooled = spool.add(capture_in_file(path), self.job_id, context, entry.skipped)
            if Stamp.of(path) != entry.stamp:
                return None
            if path in context.missing_newline and not candidate.has_waited:
                candidate.ready_at = now + _NO_NEWLINE_FACTOR * self._settle_seconds
                candidate.has_waited = True
                return None
            entry = replace(entry, records=entry.skipped + spooled.records)
            self._sent.record(entry)
            with Delivery(self._endpoint, spooled, entry.sender) as delivery:
                delivery.send(keep_waiting)
                self._sent.record(replace(entry, is_done=True))
                delivery.say_goodbye()
        return Outcome(path, spooled.records, spooled.source, tuple(context.remarks))

    def _entry(self, path: Path, stamp: Stamp) -> Entry:
        """A touched file keeps its entry. A file that has grown skips the records already sent."""
        old, digest = self._sent.entries.get(self._key(path)), _sha256(path, stamp.size)
        if old and old.sha256 == digest:
            return replace(old, stamp=stamp)
        has_grown = old and old.is_done and _sha256(path, old.stamp.size) == old.sha256
        skipped = old.records if old and has_grown else 0
        return Entry(self._key(path), stamp, digest, uuid.uuid4().hex, skipped, 0, is_done=False)


def _sha256(path: Path, size: int) -> str:
    """The digest of the file's first `size` bytes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while size > 0 and (block := file.read(min(size, 1 << 20))):
            digest.update(block)
            size -= len(block)
    return digest.hexdigest()

"""The jobs in history, each with its gravest incident, as a frame kept between requests."""

import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import polars as pl

from finitewatch.history.frames import read_frames
from finitewatch.history.manifest import DataFile
from finitewatch.history.reading import committed_files
from finitewatch.history.revisions import MERGED
from finitewatch.history.rows import to_frame
from finitewatch.history.tables import KEYS, RECENCY, Table
from finitewatch.reports.job_facts import COLUMNS
from finitewatch.reports.job_search import ORIGIN, searchable, with_text

_KEEP_SECONDS, _MAX_CHUNKS = 3600, 512
_SPAN = ("first_seen", "last_seen")
_OF_JOBS = (*COLUMNS, *_SPAN, "step", "invalid_count")
_OF_INCIDENTS = (*KEYS[Table.INCIDENTS], *_SPAN, "state", "summary", "earlier_run", *ORIGIN)


class _LatestRows:
    """The current row of each key. A commit usually adds one small file, and only that is read."""

    def __init__(
        self,
        folder: Path,
        table: Table,
        columns: Sequence[str],
        prepare: Callable[[pl.DataFrame], pl.DataFrame] = lambda rows: rows,
    ) -> None:
        self._folder, self._table, self._prepare = folder, table, prepare
        self._empty = to_frame(table, [])[[*columns, *RECENCY]]
        self.rows = prepare(self._empty)
        self._files: set[DataFile] = set()

    def update(self, committed: Sequence[DataFile], since_ns: int) -> bool:
        """Adds the files that have rows from `since_ns` on. Returns whether any have changed."""

        def is_new(file: DataFile) -> bool:
            return file.table is self._table and file.last_ns >= since_ns and file not in known

        # A file that compaction has made covers the time of those that it replaces.
        known, gone = self._files, self._files.difference(committed)
        own = [file for file in committed if file.table is self._table]
        if any(not any(_covers(file, old) for file in own) for old in gone):
            known, self._files, self.rows = set(), set(), self.rows.clear()
        if not (new := set(filter(is_new, own))):
            self._files -= gone
            return bool(gone)
        frames = read_frames(self._folder, is_new, {}, self._empty.columns)
        added = self._prepare(pl.concat([self._empty, *frames], how="diagonal_relaxed"))
        rows = self._latest(pl.concat([self.rows, added]))
        self.rows = rows.rechunk() if rows.n_chunks() > _MAX_CHUNKS else rows
        self._files = (known - gone) | new
        return True

    def _latest(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Sorts only the keys, since sorting the lists of nodes would take most of the time."""
        keys = rows[[*KEYS[self._table], *RECENCY]].with_row_index().sort(RECENCY)
        kept = keys.unique(KEYS[self._table], keep="last")["index"]
        return (
            rows
            if len(kept) == rows.height
            else rows.filter(pl.int_range(pl.len()).is_in(kept.implode()))
        )


def _covers(file: DataFile, other: DataFile) -> bool:
    return file.first_ns <= other.first_ns and other.last_ns <= file.last_ns


class JobIndex:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._frame: pl.DataFrame | None = None
        self._forget_at = 0.0

    def frame(self, since_ns: int) -> pl.DataFrame:
        """Has at least the jobs that were heard since then."""
        with self._lock:
            if time.monotonic() >= self._forget_at:
                self._forget()
            files, known, self._frame = committed_files(self._folder), self._frame, None
            has_changed = self._jobs.update(files, since_ns) | self._incidents.update(files, 0)
            if known is None or has_changed:
                known = _with_incidents(self._jobs.rows, self._incidents.rows)
            self._frame = known
            return known

    def _forget(self) -> None:
        """Or a page that stays open on the last day would collect every job for months."""
        self._jobs = _LatestRows(self._folder, Table.JOBS, _OF_JOBS, with_text)
        self._incidents = _LatestRows(self._folder, Table.INCIDENTS, _OF_INCIDENTS)
        self._frame, self._forget_at = None, time.monotonic() + _KEEP_SECONDS


def _with_incidents(jobs: pl.DataFrame, incidents: pl.DataFrame) -> pl.DataFrame:
    """An id can be used again. An incident belongs to the last job that began before it ended."""
    key = ["job_id", "first_seen"]
    owned = (
        incidents.filter(pl.col("state") != MERGED)
        .rename({"first_seen": "incident_seen"})
        .sort("last_seen")
        .join_asof(
            jobs[key].sort("first_seen"),
            left_on="last_seen",
            right_on="first_seen",
            by="job_id",
            check_sortedness=False,
        )
    )
    worst_first = [
        pl.col("state") != "recovered",
        pl.col("severity") == "critical",
        "incident_seen",
    ]
    gravest = (
        owned.sort(worst_first, descending=True)
        .group_by(key)
        .agg(
            pl.col("severity", "summary", "incident_seen", "earlier_run").first(),
            incident_state=pl.col("state").first(),
            incidents=pl.len(),
            origins=pl.struct(ORIGIN),
        )
    )
    joined = jobs[key].join(gravest, key, "left", maintain_order="left")
    return searchable(jobs.drop(RECENCY).hstack(joined.drop(key)))

"""Searches the daemon's current jobs and those in history as one list."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import polars as pl

from finitewatch.exporters.job_list import JobListing
from finitewatch.history.job_index import JobIndex
from finitewatch.history.rows import to_frame
from finitewatch.history.tables import Table
from finitewatch.reports import job_search
from finitewatch.reports.explanation import early_warning, headline
from finitewatch.reports.job_facts import Json, facts_of
from finitewatch.reports.job_search import STATUSES, Filters
from finitewatch.reports.roofline.report import timestamp

_TIMES = ("first_seen", "last_seen")
_OF_GRAVEST = ("severity", "incident_state", "summary", "earlier_run")
_ORIGIN = pl.Struct(dict.fromkeys(job_search.ORIGIN, pl.String) | {"certain": pl.Boolean})
_OF_CURRENT = (
    {
        name: to_frame(Table.JOBS, []).schema[name]
        for name in ("job_id", "name", "user", "nodes", "outcome", "failures")
    }
    | dict.fromkeys(("records", "tensor_records"), pl.Int64())
    | dict.fromkeys((*_TIMES, "severity", "incident_state", "summary"), pl.String())
    | {"origins": pl.List(_ORIGIN)}
)
# Only a current job has these.
_NOT_KEPT: Json = dict.fromkeys(("training", "headroom", "invalid_values", "invalid_elements"))
_NOT_KEPT |= {"stragglers": [], "running_senders": 0, "silent_senders": 0}


class Listing(Protocol):
    def __call__(self, *, caught_up: bool, with_past: bool) -> JobListing:
        """With `with_past`, history has every job that is no longer current, once this returns."""


@dataclass(frozen=True, slots=True)
class FoundJobs:
    current: JobListing
    _frame: pl.DataFrame
    _latest_runs: Callable[[list[str]], dict[str, int]]

    @property
    def total(self) -> int:
        return self._frame.height

    @property
    def running(self) -> int:
        return int((self._frame["outcome"] == "running").sum())

    def counts(self) -> dict[str, int]:
        """By status, the gravest first."""
        found = dict(self._frame["status"].value_counts().rows())
        return {status: found[status] for status in STATUSES if status in found}

    def places(self, least_jobs: int, limit: int | None) -> dict[str, list[Json]]:
        return job_search.faults_by_place(self._frame, least_jobs, limit)

    def jobs(self, limit: int | None, *, by_severity: bool) -> list[Json]:
        chosen = job_search.first_jobs(self._frame, limit, by_severity=by_severity)
        times = pl.col(pl.Datetime).dt.epoch("ns")
        rows = chosen.drop("_text", "_summary").with_columns(times).to_dicts()
        latest = self._latest_runs([row["job_id"] for row in rows if row["_index"] is None])
        jobs = [
            (_past_job(row) if row["_index"] is None else self.current.jobs[row["_index"]])
            | {"status": row["status"]}
            | {"id_reused": latest.get(row["job_id"], 0) > row["first_seen"]}
            for row in rows
        ]
        return [job | {"headline": headline(job)} for job in jobs]


class JobFinder:
    def __init__(self, listing: Listing, folder: Path) -> None:
        self._listing, self._index = listing, JobIndex(folder)

    def find(self, filters: Filters, *, caught_up: bool) -> FoundJobs:
        current = self._listing(caught_up=caught_up, with_past=filters.has_past)
        jobs = _frame_of(current.jobs)
        if filters.has_past:
            since_ns = round(filters.since.timestamp() * 1e9) if filters.since else 0
            jobs = job_search.with_current(self._index.frame(since_ns), jobs)

        def latest_runs(job_ids: list[str]) -> dict[str, int]:
            runs = jobs[["job_id", "first_seen"]].filter(pl.col("job_id").is_in(job_ids))
            return dict(runs.group_by("job_id").agg(pl.max("first_seen").dt.epoch("ns")).rows())

        return FoundJobs(current, job_search.matching(jobs, filters), latest_runs)


def _frame_of(current: list[Json]) -> pl.DataFrame:
    warned = [bool(early_warning(job) or job["stragglers"]) for job in current]
    frame = pl.DataFrame(
        {name: [job[name] for job in current] for name in _OF_CURRENT}, _OF_CURRENT
    )
    return job_search.searchable(
        job_search.with_text(frame)
        .with_row_index("_index")
        .with_columns(
            pl.col(_TIMES).str.to_datetime("%+", time_unit="us", time_zone="UTC"),
            has_warning=pl.Series(warned, dtype=pl.Boolean),
        )
    )


def _past_job(row: Json) -> Json:
    return {
        **facts_of(row, row["first_seen"], row["last_seen"]),
        **{name: row[name] for name in (*_OF_GRAVEST, "step", "invalid_count")},
        "incident_seen": row["incident_seen"] and timestamp(row["incident_seen"]),
        "incidents": row["incidents"] or 0,
        "origins": row["origins"] or [],
        **_NOT_KEPT,
    }

"""A job's facts other than its findings, in the same form from a snapshot and from history."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import polars as pl

from finitewatch.protocol.exit_codes import signal_of
from finitewatch.reports.roofline.report import timestamp
from finitewatch.stages.column_names import FIRST, JOB
from finitewatch.stages.jobs import Job
from finitewatch.stages.outcomes import Outcome
from finitewatch.stages.totals.merging import merge_rows

Json = dict[str, Any]

COUNTS = ("attempt", "records", "tensor_records", "dropped_records", "refused_records")
COLUMNS = (
    *("job_id", "name", "user", "nodes", "state", "outcome", "exit_code", "failures"),
    *("gpu_model", *COUNTS),
)
_VERDICT = ["metric", "kind", "cause"]


def columns_of(job: Job) -> Json:
    """The values of `COLUMNS`, which history stores."""
    outcome, ending = job.outcome, job.ending
    has_ended = outcome not in (Outcome.RUNNING, Outcome.UNKNOWN)
    failure = job.failure if has_ended else None
    codes = [ending and ending.launcher_code, failure and failure.exit_code] if has_ended else []
    failures = (*(ending.earlier if ending else ()), *([failure] if failure else []))
    return {
        "job_id": job.source.job_id,
        "name": job.name,
        "user": job.user,
        "nodes": sorted(job.nodes),
        "state": str(job.state),
        "outcome": str(outcome),
        "exit_code": next(filter(None, codes), 0 if 0 in codes and not failure else None),
        "failures": list(map(asdict, failures)),
        "gpu_model": job.source.gpu_model,
        **{name: getattr(job, name) for name in COUNTS},
    }


def facts_of(columns: Json, first_ns: int, last_ns: int) -> Json:
    """The row of an earlier release lacks some of the columns."""
    return {name: columns.get(name) for name in COLUMNS} | {
        "nodes": columns.get("nodes") or [],
        "outcome": columns.get("outcome") or str(Outcome.UNKNOWN),
        "signal": signal_of(columns.get("exit_code")),
        "failures": columns.get("failures") or [],
        "first_seen": timestamp(first_ns),
        "last_seen": timestamp(last_ns),
    }


def invalid_totals(table: pl.DataFrame, job_ids: Collection[str]) -> dict[str, list[Json]]:
    """Of counters and metrics, in the order in which they first came."""
    totals: dict[str, list[Json]] = {job_id: [] for job_id in job_ids}
    rows = table.filter(pl.col(JOB).is_in(list(job_ids))).select(JOB, *_VERDICT, FIRST, "count")
    for row in merge_rows(rows, [JOB, *_VERDICT]).sort(FIRST, *_VERDICT).drop(FIRST).to_dicts():
        totals[row.pop(JOB)].append(row)
    return totals


def tensor_totals(table: pl.DataFrame, job_ids: Collection[str]) -> dict[str, list[Json]]:
    totals: dict[str, list[Json]] = {job_id: [] for job_id in job_ids}
    rows = table.filter(pl.col(JOB).is_in(list(job_ids))).group_by(JOB, "phase", "kind")
    for job_id, phase, kind, count in sorted(rows.agg(pl.col("count").sum()).rows()):
        totals[job_id].append({"phase": phase, "kind": kind, "count": int(count)})
    return totals

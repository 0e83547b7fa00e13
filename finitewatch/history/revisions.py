"""Compares snapshots, and makes a history row for each job or incident that has changed."""

import heapq
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from finitewatch.history import tables
from finitewatch.history.rows import to_frame
from finitewatch.history.tables import REVISION, TIME, Table
from finitewatch.reports.job_facts import columns_of, invalid_totals, tensor_totals
from finitewatch.reports.rank_map import rank_map
from finitewatch.stages.incidents.report import Findings, Json
from finitewatch.stages.jobs import Job
from finitewatch.stages.state import Snapshot

MERGED = "merged"  # the state of an incident that a late rank has shown to be part of another
_KEPT_VERDICTS = 50


class _Totals(NamedTuple):
    """Of a job's invalid values."""

    of_kernels: list[Json]
    of_tensors: list[Json]


@dataclass(frozen=True, slots=True)
class _Change:
    revision: int
    at_ns: int
    job: Job
    findings: Findings | None


class Revisions:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[Job | None, Findings | None]] = {}
        self._jobs: dict[tuple[str, int], _Change] = {}
        self._incidents: dict[tuple[str, str], dict[str, Any]] = {}
        self._totals: dict[str, _Totals] = {}
        self._tables: Mapping[str, pl.DataFrame] = {}

    def note(self, snapshot: Snapshot) -> None:
        """Snapshots share the jobs and findings that have not changed."""
        ids = snapshot.jobs.keys() | snapshot.findings.keys()
        self._save_totals({job_id for job_id, _ in self._jobs} - snapshot.jobs.keys())
        self._tables = snapshot.tables
        before, self._seen = self._seen, {}
        for job_id in ids:
            job, findings = self._seen[job_id] = (
                snapshot.jobs.get(job_id),
                snapshot.findings.get(job_id),
            )
            old_job, old_findings = before.get(job_id, (None, None))
            if job and (job is not old_job or findings is not old_findings):
                change = _Change(snapshot.entries, snapshot.at_ns or job.last_ns, job, findings)
                self._jobs[job_id, job.first_ns] = change
                self._totals.pop(job_id, None)
            if findings and findings is not old_findings:
                is_new_run = not (job and old_job and job.first_ns == old_job.first_ns)
                self._note_incidents(job_id, findings, old_findings, snapshot, is_new_run)

    def take(self) -> dict[Table, pl.DataFrame]:
        self._save_totals({job_id for job_id, _ in self._jobs})
        jobs = [
            _job_row(job_id, change, self._totals[job_id])
            for (job_id, _), change in self._jobs.items()
        ]
        rows = {Table.JOBS: jobs, Table.INCIDENTS: list(self._incidents.values())}
        self._jobs, self._incidents, self._totals = {}, {}, {}
        return {table: to_frame(table, each) for table, each in rows.items() if each}

    def _save_totals(self, job_ids: set[str]) -> None:
        """Reads the totals from the last snapshot, while it still has these jobs."""
        if new := job_ids - self._totals.keys():
            of_kernels = invalid_totals(self._tables["invalid"], new)
            of_tensors = tensor_totals(self._tables["tensors"], new)
            self._totals |= {each: _Totals(of_kernels[each], of_tensors[each]) for each in new}

    def _note_incidents(
        self,
        job_id: str,
        findings: Findings,
        before: Findings | None,
        snapshot: Snapshot,
        is_new_run: bool,
    ) -> None:
        old = {each["incident_id"]: each for each in (before.incidents if before else ())}
        if is_new_run and not any(each["incident_id"] in old for each in findings.incidents):
            old = {}  # the old incidents expired, and the job id was then used again
        job, changed = snapshot.jobs.get(job_id), []
        for each in findings.incidents:
            known = old.pop(each["incident_id"], None)
            # History files it under the expired job, of whose runs it was not an earlier one.
            is_of_expired = job and known and known["last_ns"] == each["last_ns"] < job.first_ns
            if known != each and not is_of_expired:
                changed.append(each)
        # An incident that has disappeared was merged, unless the limit pushed it out.
        if len(findings.incidents) < snapshot.policy.thresholds.max_per_job:
            changed += [each | {"state": MERGED} for each in old.values()]
        for incident in changed:
            self._incidents[job_id, incident["incident_id"]] = {
                **_span(
                    job_id,
                    snapshot.entries,
                    snapshot.at_ns,
                    incident["first_ns"],
                    incident["last_ns"],
                ),
                **{name: incident[name] for name in tables.INCIDENT_FIELDS},
                **{name: incident[name] for name in ("attempt", "earlier_run")},
                **{name: incident["origin"][name] for name in tables.INCIDENT_ORIGIN},
                "report": json.dumps(incident),
            }


def _span(job_id: str, revision: int, at_ns: int, first_ns: int, last_ns: int) -> Mapping[str, Any]:
    times = {TIME: max(at_ns, last_ns), "first_seen": first_ns, "last_seen": last_ns}
    return {"job_id": job_id, REVISION: revision} | {name: ns // 1000 for name, ns in times.items()}


def _job_row(job_id: str, change: _Change, totals: _Totals) -> dict[str, Any]:
    job, findings = change.job, change.findings or Findings(None, None, ())
    # A large job's map is slow to make, and readers take a running job's from the snapshot.
    ranks = None if job.running_senders else rank_map(findings.timelines, findings.incidents)
    commonest = heapq.nlargest(_KEPT_VERDICTS, totals.of_kernels, lambda each: each["count"])
    details = {
        "training": findings.training,
        "headroom": findings.headroom,
        "stragglers": findings.stragglers,
        "tensor_invalid_values": totals.of_tensors,
        "invalid_values": [each for each in totals.of_kernels if each in commonest],
        "rank_map": ranks and ranks.to_json(),
    }
    return {
        **columns_of(job),
        **_span(job_id, change.revision, change.at_ns, job.first_ns, job.last_ns),
        "step": findings.training and findings.training["step"],
        "invalid_count": min(sum(row["count"] for rows in totals for row in rows), 2**63 - 1),
        "source": job.source.encode().decode(),
        "details": json.dumps(details),
    }

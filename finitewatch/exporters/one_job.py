"""Finds one job, among the current ones or else in history, for the API and the page."""

from dataclasses import dataclass
from pathlib import Path

from finitewatch.exporters.job_list import incident_report, list_incidents
from finitewatch.exporters.snapshot_holder import SnapshotHolder
from finitewatch.history.past import PastJob, Span
from finitewatch.history.past_metrics import past_metrics
from finitewatch.reports.analysis.jobs import job_report
from finitewatch.reports.analysis.selection import Selection
from finitewatch.reports.job_facts import Json
from finitewatch.reports.rank_map import RankMap, rank_map
from finitewatch.reports.roofline.report import roofline_report
from finitewatch.stages.state import Snapshot

_COMMIT_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class OneJob:
    job_id: str
    snapshot: Snapshot
    past: PastJob | None  # None for a current job

    def incidents(self) -> Json:
        if self.past is None:
            return list_incidents(self.snapshot, self.job_id)
        return incident_report(self.past.facts(), self.past.findings())

    def roofline(self) -> Json:
        if self.past is None:
            return roofline_report(self.snapshot, self.job_id)
        return self.past.roofline(self.snapshot.catalog)

    def metrics(self, selection: Selection) -> Json:
        if self.past is None:
            return job_report(self.snapshot, self.job_id, selection)
        return past_metrics(self.past, self.snapshot.catalog, selection)

    def rank_map(self) -> RankMap | None:
        if self.past is not None:
            return self.past.rank_map()
        findings = self.snapshot.findings.get(self.job_id)
        return rank_map(findings.timelines, findings.incidents) if findings else None


def find_job(
    snapshots: SnapshotHolder, snapshot: Snapshot, folder: Path, job_id: str, span: Span | None
) -> OneJob | None:
    """With a span, even a current job is read from history."""
    if span is None and job_id in snapshot.jobs:
        return OneJob(job_id, snapshot, None)
    if span is not None or snapshots.may_lack_expired_jobs:
        snapshots.ask_for_commit(_COMMIT_SECONDS)
    past = PastJob(folder, job_id, span)
    return OneJob(job_id, snapshot, past) if past.exists else None

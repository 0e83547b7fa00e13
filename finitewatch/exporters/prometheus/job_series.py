"""The series of each job's state, and of its senders that have gone silent."""

from collections.abc import Iterator

from finitewatch.exporters.prometheus.families import Family, gauge
from finitewatch.exporters.prometheus.labels import label, optional_label
from finitewatch.stages.state import Snapshot

_SEVERITIES = ("critical", "warning", "ok")


def job_series(snapshot: Snapshot) -> Iterator[Family]:
    """At the series cap, healthy jobs are left out first."""
    room = snapshot.policy.series("jobs")[1]
    silent = [
        (label(job_id), *map(optional_label, job.first_silent), job.silent_senders)
        for job_id, job in snapshot.jobs.items()
        if job.silent_senders and job.first_silent
    ][: room // 2]
    yield gauge(
        "silent_senders",
        "Processes that stopped without a goodbye, and where the first of them ran.",
        ["job_id", "node", "rank"],
        silent,
    )
    jobs = [
        (label(job_id), str(job.state), _severity(snapshot, job_id), 1)
        for job_id, job in reversed(list(snapshot.jobs.items()))
    ]
    jobs.sort(key=lambda row: (_SEVERITIES.index(row[2]), row[1] != "running"))
    yield gauge(
        "job_info",
        "A job's state, and the severity of its gravest incident.",
        ["job_id", "state", "severity"],
        jobs[: room - len(silent)],
    )


def _severity(snapshot: Snapshot, job_id: str) -> str:
    findings = snapshot.findings.get(job_id)
    return str(findings.incidents[0]["severity"]) if findings and findings.incidents else "ok"

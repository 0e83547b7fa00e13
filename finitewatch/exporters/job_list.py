"""The jobs, as /api/v1/jobs lists them."""

from collections import defaultdict
from typing import Any

from finitewatch.roofline.report import timestamp
from finitewatch.stages.names import FIRST, JOB
from finitewatch.stages.state import Snapshot
from finitewatch.stages.totals import merge_rows

_KEYS = ["metric", "kind", "cause"]


def list_jobs(snapshot: Snapshot) -> list[dict[str, Any]]:
    """Newest first."""
    invalid = defaultdict(list)
    rows = merge_rows(snapshot.tables["invalid"].select(JOB, *_KEYS, FIRST, "count"), [JOB, *_KEYS])
    for row in rows.sort(FIRST, *_KEYS).drop(FIRST).iter_rows(named=True):
        invalid[row.pop(JOB)].append(row)
    return [
        {
            "job_id": job_id,
            "state": str(job.state),
            "attempt": job.attempt,
            "gpu_model": job.source.gpu_model,
            "first_seen": timestamp(job.first_ns),
            "last_seen": timestamp(job.last_ns),
            "running_senders": job.running_senders,
            "silent_senders": job.silent_senders,
            "records": job.records,
            "dropped_records": job.dropped_records,
            "refused_records": job.refused_records,
            "invalid_values": invalid[job_id],
        }
        for job_id, job in reversed(list(snapshot.jobs.items()))
    ]

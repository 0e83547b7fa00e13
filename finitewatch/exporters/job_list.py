"""The jobs and their incidents, as the API lists them."""

from dataclasses import dataclass

from finitewatch.reports.job_facts import Json, columns_of, facts_of, invalid_totals, tensor_totals
from finitewatch.reports.job_search import ORIGIN
from finitewatch.reports.roofline.report import timestamp
from finitewatch.stages.column_names import JOB
from finitewatch.stages.incidents.report import Findings
from finitewatch.stages.jobs import Job
from finitewatch.stages.state import Snapshot

_NO_FINDINGS = Findings(None, None, ())


@dataclass(frozen=True, slots=True)
class JobListing:
    jobs: list[Json]
    fault: str | None
    is_complete: bool = True  # False in a cluster, if a partition's worker did not answer


def list_jobs(snapshot: Snapshot) -> list[Json]:
    """Newest first."""
    invalid = invalid_totals(snapshot.tables["invalid"], snapshot.jobs)
    in_tensors = dict(snapshot.tables["tensors"].select(JOB, "count").group_by(JOB).sum().rows())
    return [
        {
            **facts_of(columns_of(job), job.first_ns, job.last_ns),
            **_findings(snapshot.findings.get(job_id, _NO_FINDINGS), job),
            "running_senders": job.running_senders,
            "silent_senders": job.silent_senders,
            "invalid_values": invalid[job_id],
            "invalid_elements": (elements := int(in_tensors.get(job_id, 0))),
            "invalid_count": elements + sum(row["count"] for row in invalid[job_id]),
        }
        for job_id, job in reversed(list(snapshot.jobs.items()))
    ]


def list_incidents(snapshot: Snapshot, job_id: str) -> Json:
    """Also works for an expired job, as long as its incidents are kept."""
    facts = facts_of({"job_id": job_id, "state": "expired"}, 0, 0)
    facts |= {"first_seen": None, "last_seen": None}
    if job := snapshot.jobs.get(job_id):
        facts = facts_of(columns_of(job), job.first_ns, job.last_ns)
    facts |= {
        "invalid_values": invalid_totals(snapshot.tables["invalid"], [job_id])[job_id],
        "tensor_invalid_values": tensor_totals(snapshot.tables["tensors"], [job_id])[job_id],
    }
    return incident_report(facts, snapshot.findings.get(job_id, _NO_FINDINGS))


def incident_report(facts: Json, findings: Findings) -> Json:
    incidents = [_public(each, facts["first_seen"] or "") for each in findings.incidents]
    incidents.sort(key=lambda each: each["last_seen"] < (facts["first_seen"] or ""))
    return facts | {"incidents": incidents} | _of_training(findings)


def _findings(findings: Findings, job: Job) -> Json:
    """Leaves out the incidents of an expired job that had the same id."""
    incidents = [each for each in findings.incidents if each["last_ns"] >= job.first_ns]
    gravest = incidents[0] if incidents else {}
    return {
        "severity": gravest.get("severity"),
        "incident_state": gravest.get("state"),
        "incident_seen": timestamp(gravest["first_ns"]) if gravest else None,
        "earlier_run": gravest.get("earlier_run"),
        "summary": gravest.get("summary"),
        "incidents": len(incidents),
        "origins": [{key: (each["origin"] | each)[key] for key in ORIGIN} for each in incidents],
        "step": findings.training and findings.training["step"],
        **_of_training(findings),
    }


def _of_training(findings: Findings) -> Json:
    return {
        "training": findings.training,
        "headroom": findings.headroom,
        "stragglers": list(findings.stragglers),
    }


def _public(incident: Json, job_began: str) -> Json:
    first, last = timestamp(incident["first_ns"]), timestamp(incident["last_ns"])
    own = {key: value for key, value in incident.items() if not key.endswith("_ns")}
    is_earlier = incident.get("earlier_run", False) or last < job_began
    return own | {"first_seen": first, "last_seen": last, "earlier_run": is_earlier}

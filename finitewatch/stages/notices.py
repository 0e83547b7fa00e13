"""Lines for the daemon's log. The stages return them, because they do no logging themselves."""

from dataclasses import dataclass

_MAX_PER_JOB = 500

Noticed = dict[str, set[str]]  # for each job, the "cause:metric" of each notice given so far


@dataclass(frozen=True, slots=True)
class Notice:
    job_id: str
    metric: str
    cause: str
    text: str


def is_new(noticed: Noticed, job_id: str, metric: str, cause: str) -> bool:
    known = noticed.get(job_id, set())
    return len(known) < _MAX_PER_JOB and f"{cause}:{metric}" not in known


def once(noticed: Noticed, notice: Notice) -> list[Notice]:
    """Returns the notice only the first time that its job has this cause for this metric."""
    if not is_new(noticed, notice.job_id, notice.metric, notice.cause):
        return []
    known = noticed.setdefault(notice.job_id, set())
    known.add(f"{notice.cause}:{notice.metric}")
    if len(known) < _MAX_PER_JOB:
        return [notice]
    text = f"that makes {len(known)} warnings; further causes are counted, not logged"
    return [notice, Notice(notice.job_id, "", "too_many", text)]

"""How a job has ended, and which machines keep failing, in words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from finitewatch.protocol.exit_codes import LOST_PEER, OUT_OF_MEMORY, STOPPED, signal_of
from finitewatch.protocol.source import ATTEMPTS_PER_REQUEUE
from finitewatch.reports.roofline.captions import counted

Json = Mapping[str, Any]

_FAULTS = {"nan": "NaN", "failed": "failed", "lost": "lost"}
_NAMED_NODES = 4


def outcome_in_brief(job: Json) -> str:
    outcome = job.get("outcome") or job["state"]
    code = job.get("signal") or (job.get("exit_code") and f"exit {job['exit_code']}")
    return f"{outcome} ({code})" if code else str(outcome).replace("_", " ")


def nodes_in_brief(nodes: Sequence[str]) -> str:
    more = len(nodes) - _NAMED_NODES
    return ", ".join(nodes[:_NAMED_NODES]) + f" and {more:,} more" * (more > 0)


def ending(job: Json) -> str:
    """A sentence, or nothing if the job is running or has finished."""
    if job.get("outcome") == "no_data":
        if refused := job.get("refused_records"):
            return f"The daemon refused all of its {refused:,} records; the daemon's log says why."
        return "It ended without sending a record, so nothing is known of its values."
    if job.get("outcome") not in ("failed", "lost"):
        return ""
    failure = job["failures"][-1]
    return f"It {_failure(failure, job['exit_code'] or failure['exit_code'])}."


def earlier_endings(job: Json) -> Iterator[str]:
    failures = job.get("failures", [])
    for failure in failures[:-1] if job.get("outcome") in ("failed", "lost") else failures:
        run = attempt_in_words(failure["attempt"])
        yield f"An earlier run ({run}) {_failure(failure, failure['exit_code'])}."


def attempt_in_words(attempt: int) -> str:
    requeues, restarts = divmod(attempt, ATTEMPTS_PER_REQUEUE)
    return f"requeue {requeues}, attempt {restarts}" if requeues else f"attempt {restarts}"


def _failure(failure: Json, code: int | None) -> str:
    rank = "" if failure["rank"] is None else f"rank {failure['rank']} of "
    place, error = f"on {rank}node {failure['node']}", failure["error"]
    if error == LOST_PEER:
        return f"lost contact with another rank, which was first noticed {place}"
    if error:
        return f"{'ran out of memory' if error == OUT_OF_MEMORY else f'raised {error}'} {place}"
    if not code:
        return f"stopped without a goodbye {place}: its process, node or network has failed"
    if code in STOPPED:
        return f"was stopped by {signal_of(code)}"
    if signal := signal_of(code):
        hint = ", which a lack of memory or a scheduler can cause" * (signal == "SIGKILL")
        return f"was killed by {signal} {place}{hint}"
    return f"exited with code {code}, after a failure {place}"


def recurrences(places: Json) -> Iterator[str]:
    for each in places["nodes"]:
        jobs = f"{each['jobs']:,} of its {each['all_jobs'] or each['jobs']:,} jobs went wrong there"
        yield f"Node {each['node']} recurs: {jobs} first ({faults_in_brief(each)})."
    for each in places["gpus"]:
        jobs = f"{counted(each['jobs'], 'job')} went wrong there first"
        yield f"{each['gpu_uuid']} of {each['node']} recurs: {jobs} ({faults_in_brief(each)})."


def faults_in_brief(place: Json) -> str:
    return ", ".join(f"{place[key]:,} {word}" for key, word in _FAULTS.items() if place[key])

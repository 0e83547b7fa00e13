"""`finitewatch status`."""

from typing import Any

from finitewatch.cli.daemon_api import DEFAULT_URL, Url, fetch
from finitewatch.cli.explanation import headroom_in_words
from finitewatch.cli.terminal import Format, FormatOption, print_json, print_rows, say

_HEADERS = ("job_id", "severity", "state", "step", "summary")


def status(url: Url = DEFAULT_URL, form: FormatOption = Format.TABLE) -> None:
    """List the jobs, the gravest first."""
    jobs = sorted(fetch(url)["jobs"], key=_gravity)
    if form is Format.JSON:
        print_json({"jobs": jobs})
    elif jobs or form is Format.CSV:
        print_rows(form, "jobs", _HEADERS, [_row(job) for job in jobs])
    else:
        say("The daemon has no jobs. Start one with `finitewatch run -- python train.py`.")


def _is_tight(job: dict[str, Any]) -> bool:
    return bool(job["headroom"] and job["headroom"]["is_low"])


def _gravity(job: dict[str, Any]) -> tuple[int, bool, bool]:
    severity = {"critical": 0, "warning": 1}.get(job["severity"], 2)
    return severity, job["incident_state"] != "open", not _is_tight(job)


def _row(job: dict[str, Any]) -> dict[str, Any]:
    summary = job["summary"] or (headroom_in_words(job["headroom"]) if _is_tight(job) else "")
    step = job["training"] and job["training"]["step"]
    return job | {"severity": job["severity"] or "ok", "step": step, "summary": summary}

"""The tables of `status`."""

from typing import Any

from finitewatch.cli.terminal import Format, print_json, print_rows, say
from finitewatch.reports.endings import outcome_in_brief, recurrences
from finitewatch.reports.moments import to_the_minute
from finitewatch.reports.roofline.captions import printable

Json = dict[str, Any]

_IN_TABLE = ("job_id", "severity", "outcome", "user", "last_seen", "step", "summary")
_IN_CSV = (
    *("job_id", "severity", "state", "step", "summary", "outcome", "exit_code", "signal"),
    *("status", "name", "user", "nodes", "first_seen", "last_seen"),
)
_OF_PLACES = (
    "node",
    "gpu_uuid",
    "jobs",
    "all_jobs",
    "nan",
    "failed",
    "lost",
    "last_seen",
    "job_ids",
)


def print_jobs(answer: Json, form: Format) -> None:
    rows = [
        job
        | {"severity": job["severity"] or "ok", "summary": job["headline"]}
        | {"nodes": " ".join(job["nodes"])}
        for job in answer["jobs"]
    ]
    if form is Format.CSV:
        print_rows(form, "jobs", _IN_CSV, rows)
        return
    for row in rows:
        last_seen = "now" if row["outcome"] == "running" else to_the_minute(row["last_seen"])
        row |= {"severity": row["status"], "outcome": outcome_in_brief(row), "last_seen": last_seen}
    print_rows(form, "jobs", _IN_TABLE, rows)
    for number, text in enumerate(recurrences(answer["recurring"])):
        print("\n" * (not number) + printable(text))


def print_places(answer: Json, form: Format) -> None:
    rows = [
        dict.fromkeys(_OF_PLACES) | place | {"job_ids": " ".join(place["job_ids"])}
        for place in (*answer["nodes"], *answer["gpus"])
    ]
    if form is Format.JSON:
        print_json({key: answer[key] for key in ("nodes", "gpus")})
    elif form is Format.CSV:
        print_rows(form, "", _OF_PLACES, rows)
    elif rows:
        headers = [name for name in _OF_PLACES if name != "gpu_uuid" or answer["gpus"]]
        print_rows(
            form, "", headers, [r | {"last_seen": to_the_minute(r["last_seen"])} for r in rows]
        )
    else:
        say("No job of this period has had a fault that began on a known node.")

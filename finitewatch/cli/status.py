"""`finitewatch status`."""

from enum import StrEnum
from typing import Annotated, Any
from urllib.parse import urlencode

import typer

from finitewatch.cli.daemon_api import DEFAULT_URL, Url, request
from finitewatch.cli.render import job_tables
from finitewatch.cli.terminal import Format, FormatOption, fail, print_json, say
from finitewatch.cli.times import Since, Until, time_range
from finitewatch.reports.roofline.captions import counted

_Query = dict[str, list[str]]


class By(StrEnum):
    JOB = "job"
    NODE = "node"


def _repeatable(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{text} Repeatable.")


def status(
    url: Url = DEFAULT_URL,
    since: Since = None,
    until: Until = None,
    find: Annotated[
        str | None,
        typer.Option(
            "--find",
            "--search",
            metavar="WORDS",
            help="Only jobs with these in their id, name, user, nodes or incident.",
        ),
    ] = None,
    severities: Annotated[
        list[str] | None,
        _repeatable(
            "--severity", "WORD", "critical, warning, failed, lost, no_data, unknown or ok."
        ),
    ] = None,
    outcomes: Annotated[
        list[str] | None,
        _repeatable("--outcome", "WORD", "running, finished, failed, lost, no_data or unknown."),
    ] = None,
    nodes: Annotated[
        list[str] | None, _repeatable("--node", "NAME", "Jobs that ran on it.")
    ] = None,
    users: Annotated[list[str] | None, _repeatable("--user", "NAME", "This user's jobs.")] = None,
    by: Annotated[
        By, typer.Option(help="With node: where faults began, by default in the last 7 days.")
    ] = By.JOB,
    limit: Annotated[
        int | None,
        typer.Option(min=1, help="The most rows to list.", show_default="1000 with --since"),
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """List the current jobs, or those of a period, the gravest first."""
    period = time_range(since, until)
    chosen = {
        "find": [find] if find else [],
        "severity": _words(severities),
        "outcome": _words(outcomes),
        "node": nodes or [],
        "user": users or [],
    }
    query = period | chosen | {"limit": [str(limit)] if limit else []}
    if by is By.NODE:
        job_tables.print_places(_ask(url, "nodes", query), form)
        return
    answer = _ask(url, "jobs", query | {"sort": ["severity"]})
    if "total" not in answer:
        fail(f"the daemon at {url} is older than this command; upgrade it")
    if form is Format.JSON:
        print_json({key: answer[key] for key in ("jobs", "total", "recurring")})
    elif answer["jobs"] or form is Format.CSV:
        job_tables.print_jobs(answer, form)
    if len(answer["jobs"]) < answer["total"]:
        say(f"These are the gravest of {answer['total']:,} jobs. --limit shows more.")
    if form is not Format.TABLE:
        return
    has_past = not period and _say_past_jobs(url, chosen, answer)
    if not (answer["jobs"] or has_past):
        how = "Start one with `finitewatch run -- python train.py`."
        say("No job matches." if any(query.values()) else f"The daemon has no jobs. {how}")


def _words(given: list[str] | None) -> list[str]:
    words = (word.strip().lower() for each in given or () for word in each.split(","))
    return [word.replace(" ", "_").replace("-", "_") for word in words]


def _ask(url: str, route: str, query: _Query) -> Any:
    answer = request(url, f"{route}?{urlencode(query, doseq=True, errors='replace')}")
    if not answer.get("complete", True):
        say("warning: some of the cluster's partitions did not answer, so their jobs are missing")
    return answer


def _say_past_jobs(url: str, chosen: _Query, current: Any) -> bool:
    """Points to the shortest period that has further jobs. Returns whether any has."""
    for since in ("1d", "7d", "1970-01-01") if not current["jobs"] else ("1d",):
        found = _ask(url, "jobs", chosen | {"since": [since], "limit": ["0"]})
        if (more := found["total"] - current["total"]) > 0:
            past = {key: n - current["counts"].get(key, 0) for key, n in found["counts"].items()}
            kinds = ", ".join(f"{n:,} {key.replace('_', ' ')}" for key, n in past.items() if n > 0)
            start = "" if current["jobs"] else "No job is current. "
            say(f"{start}With --since {since}, history adds {counted(more, 'job')}: {kinds}.")
            return True
    return False

"""A job's incidents, laid out for a terminal."""

import textwrap
from collections.abc import Iterator

from finitewatch.cli import terminal
from finitewatch.reports.endings import nodes_in_brief, outcome_in_brief
from finitewatch.reports.explanation import Json, details, notes, occasion
from finitewatch.reports.moments import to_the_minute
from finitewatch.reports.roofline.captions import counted, printable

_LABEL_WIDTH = 12
_MAX_WIDTH = 110
_INCIDENTS_WITH_DETAILS = 3


def explanation(report: Json) -> str:
    incidents, training = report["incidents"], report["training"] or {}
    step = "" if training.get("step") is None else f", at step {training['step']:,}"
    found = counted(len(incidents), "incident") if incidents else "no incident"
    lines = _wrapped(f"Job {report['job_id']} ({outcome_in_brief(report)}{step}): {found}.")
    if (nodes := report.get("nodes")) and report["first_seen"]:
        first, last = (to_the_minute(report[end]) for end in ("first_seen", "last_seen"))
        lines += _wrapped(f"{_owner(report)}{first} to {last}, on {nodes_in_brief(nodes)}.")
    for number, incident in enumerate(incidents):
        state = incident["state"].replace("_", " ")
        title = f"{incident['severity'].upper()} ({state}, {incident['incident_id']})"
        lines += ["", f"{title}, {occasion(incident)}", *_wrapped(incident["summary"], "  ")]
        if number < _INCIDENTS_WITH_DETAILS:
            lines += ["", *_labelled(details(incident))]
    if more := _labelled(notes(report)):
        lines += ["", *more]
    return "\n".join(lines)


def _owner(report: Json) -> str:
    owner = " by ".join(filter(None, (report["name"], report["user"])))
    return owner and f"{owner}, "


def _wrapped(text: str, first: str = "", rest: str | None = None) -> list[str]:
    return textwrap.wrap(
        printable(text),
        max(40, min(terminal.width(), _MAX_WIDTH)),
        initial_indent=first,
        subsequent_indent=first if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _labelled(pairs: Iterator[tuple[str, str]]) -> list[str]:
    lines: list[str] = []
    previous = None
    for label, text in pairs:
        shown = "" if label == previous else label
        lines += _wrapped(text, f"  {shown:{_LABEL_WIDTH}}", " " * (_LABEL_WIDTH + 2))
        previous = label
    return lines

"""The summary after an analysis: which values were invalid and why, and what was missing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from finitewatch.cli.render.metric_tables import SPELLED, Json
from finitewatch.cli.terminal import say
from finitewatch.reports.analysis.selection import By
from finitewatch.reports.roofline.captions import counted

_NAMES_SHOWN = 4
_CAUSES = {
    "input": "the profiler wrote NaN or Inf",
    "zero_division": "a denominator was 0, as for an idle unit, a duration of 0 or a clock of 0",
    "domain": "an operation had no result, such as SQRT of a negative number",
    "overflow": "a result passed the largest float",
    "sentinel": "a counter held a value that stands for 'no reading'",
    "bounds": "a value was outside its bounds, such as negative bytes",
}


def say_summary(report: Json, by: By) -> None:
    on = f" on {report['gpu_model']}" if report["gpu_model"] else ""
    hint = " --by kernel shows each." * (by is By.ALL and report["kernels"] > 1)
    launches = counted(report["launches"], "launch", "launches")
    lines = ["", f"{launches} of {counted(report['kernels'], 'kernel')}{on}.{hint}"]
    if total := sum(row["count"] for row in report["invalid_values"]):
        lines += [f"Left out: {counted(total, 'invalid value')}."]
        lines += _by_cause(report["invalid_values"])
    if total := sum(row["count"] for row in report["invalid_results"]):
        lines += [f"Computed from finite values, but invalid: {counted(total, 'result')}."]
        lines += _by_cause(report["invalid_results"])
    if not (report["invalid_values"] or report["invalid_results"]):
        lines.append("No value was invalid.")
    if counters := report.get("missing_counters"):
        lines.append(f"Not collected, so what needs them is absent (-): {_some(counters)}.")
    if facts := report.get("missing_facts"):
        settings = " ".join(f"--set {name}=VALUE" for name in facts[:_NAMES_SHOWN])
        lines.append(
            f"Not known, so what needs them is absent (-): {_some(facts)}. Pass {settings}"
        )
    lines += [f"note: {remark}" for remark in report.get("remarks", ())]
    say("\n".join(lines))


def _by_cause(rows: Sequence[Json]) -> Iterator[str]:
    causes = defaultdict(list)
    for row in rows:
        causes[row["cause"]].append(row)
    for cause, found in causes.items():
        kinds = Counter[str]()
        for row in found:
            kinds[SPELLED[row["kind"]]] += row["count"]
        amounts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
        yield f"  {amounts} ({cause}): {_CAUSES[cause]}"
        yield f"    in {_some(list(dict.fromkeys(row['metric'] or 'others' for row in found)))}"


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)

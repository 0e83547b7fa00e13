"""What is worth one line in the log: the first time that a job's metric is invalid for a cause."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from finitewatch.metrics.formula.printer import show
from finitewatch.metrics.packs.pack import Limits
from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.stages.column_names import JOB, NODE, RECORD
from finitewatch.stages.kernels.filter import COLUMN
from finitewatch.stages.kernels.plan import Plan

_SPELLED = {"nan": "NaN", "posinf": "+Inf", "neginf": "-Inf", "out_of_range": "out of range"}
_REASONS = {
    "input": "A counter in the formula arrived as NaN or Inf; look at that counter first.",
    "zero_division": (
        "A denominator was 0, as it is for an idle unit or a launch too short to time. If that is "
        "expected, guard the formula: `a / b if b != 0 else None`."
    ),
    "domain": "An operation had no result, as with SQRT or LOG of a negative number, or LOG(0).",
    "overflow": "The result passed the largest 64-bit float, or the formula holds an infinity.",
    "sentinel": "A counter in the formula held a value that its source uses for 'no reading'.",
    "bounds": "A counter or metric in the formula was outside its declared bounds.",
}


@dataclass(frozen=True, slots=True)
class Notice:
    job_id: str
    metric: str
    cause: str
    text: str


def first_cells(quarantine: pl.DataFrame) -> pl.DataFrame:
    """The first invalid cell of each job, metric and cause."""
    return quarantine.unique([JOB, "metric", "cause"], keep="first", maintain_order=True)


def describe_cells(cells: pl.DataFrame, plan: Plan) -> Iterator[tuple[int, Notice]]:
    for cell in cells.iter_rows(named=True):
        column, cause, value = cell[COLUMN], cell["cause"], cell["value"]
        output = plan.outputs.get(column)
        if cell["kind"] == "out_of_range" and value == value:
            reason = _own_limits(value, cause, plan.rules.limits.get(column, Limits()))
        elif output is None:
            reason = "It arrived so: the job or its profiler produced this value."
        else:
            reason = _REASONS[cause]
        formula = "" if output is None else f" Formula: {show(output.metric.tree)}."
        text = (
            f"{cell['metric']!r} is {_SPELLED[cell['kind']]} ({cause}), first in kernel "
            f"{cell[KERNEL][:200]!r} on {cell[NODE]!r}.{formula} {reason}"
        )
        yield cell[RECORD], Notice(cell[JOB], cell["metric"], cause, text)


def describe_hints(job_id: str, plan: Plan) -> Iterator[Notice]:
    for metric, hint in plan.hints.items():
        yield Notice(job_id, metric, "absent", f"{metric!r}: {hint}")


def _own_limits(value: float, cause: str, limits: Limits) -> str:
    if cause == "sentinel":
        return f"{value:.17g} is a declared sentinel: its source had no reading."
    if limits.min is not None and value < limits.min:
        return f"{value:g} is below its declared minimum, {limits.min}."
    return f"{value:g} is above its declared maximum, {limits.max}."

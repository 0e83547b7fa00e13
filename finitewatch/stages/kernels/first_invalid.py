"""Describes, for the log, the first time that a job's metric is invalid for each cause."""

from collections.abc import Iterator

import polars as pl

from finitewatch.metrics.formula.printer import show
from finitewatch.metrics.packs.pack import Limits
from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.stages.column_names import JOB, NODE, RECORD
from finitewatch.stages.kernels.batch import KernelResults
from finitewatch.stages.kernels.filter import COLUMN
from finitewatch.stages.kernels.plan import Plan
from finitewatch.stages.notices import Notice, Noticed, is_new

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


def find_notices(results: KernelResults, noticed: Noticed) -> Iterator[tuple[int, Notice]]:
    """Each notice comes with the id of its record, by which the caller orders them."""
    keys = [JOB, "metric", "cause"]
    cells = results.filtered.quarantine.unique(keys, keep="first", maintain_order=True)
    are_new = [is_new(noticed, *key) for key in cells.select(keys).iter_rows()]
    yield from _describe(cells.filter(pl.Series(are_new, dtype=pl.Boolean)), results.plan)
    firsts = {batch.source.job_id: batch.first_record for batch in reversed(results.batches)}
    for job_id, first in firsts.items():
        for metric, hint in results.plan.hints.items():
            yield first, Notice(job_id, metric, "absent", f"{metric!r}: {hint}")


def _describe(cells: pl.DataFrame, plan: Plan) -> Iterator[tuple[int, Notice]]:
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


def _own_limits(value: float, cause: str, limits: Limits) -> str:
    if cause == "sentinel":
        return f"{value:.17g} is a declared sentinel: its source had no reading."
    if limits.min is not None and value < limits.min:
        return f"{value:g} is below its declared minimum, {limits.min}."
    return f"{value:g} is above its declared maximum, {limits.max}."

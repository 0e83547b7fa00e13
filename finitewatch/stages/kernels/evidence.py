"""Finds, in the quarantine of a pass, what the burst rules need of each batch in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.protocol.tensor_records import KINDS
from finitewatch.stages.column_names import JOB, RECORD
from finitewatch.stages.incidents.expected import Expected, is_expected, patterns_for
from finitewatch.stages.incidents.invalid_rates import InvalidCount, SeriesKind
from finitewatch.stages.kernels.batch import KernelBatch, KernelResults
from finitewatch.stages.kernels.filter import COLUMN
from finitewatch.stages.totals.merging import collected, grouped

_KERNEL_CHARS = 1024


@dataclass(slots=True)
class KernelEvidence:
    sightings: dict[str, InvalidCount] = field(default_factory=dict)
    invalid_records: int = 0


def add_sightings(
    batches: dict[int, KernelEvidence],
    arrivals: Sequence[KernelBatch],
    outcome: KernelResults,
    expected: Sequence[Expected],
) -> None:
    """`batches` is by journal entry. A large one is seen in parts, in order."""
    if not outcome.filtered.quarantine.height:
        return
    is_derived = pl.col(COLUMN).is_in(list(outcome.plan.outputs))
    # A metric that a NaN counter has made NaN says nothing that the counter does not.
    is_news = pl.col("kind").is_in(KINDS) & (is_derived != (pl.col("cause") == "input"))
    starts = pl.Series([arrival.first_record for arrival in arrivals])
    cells = outcome.filtered.quarantine.filter(is_news)
    if expected:
        cells = _unexpected(cells, expected)
    cells = cells.with_columns(
        is_derived.alias("derived"), part=starts.search_sorted(cells[RECORD], side="right") - 1
    )
    for arrival in arrivals:
        batches.setdefault(arrival.entry, KernelEvidence())
    inputs = grouped(cells.filter(~cells["derived"]), ["part"], pl.col(RECORD).n_unique())
    for part, records in inputs.rows():
        batches[arrivals[part].entry].invalid_records += records
    series = collected(
        cells.lazy()
        .group_by("part", "derived", "metric", maintain_order=True)
        .agg(pl.len(), pl.col(KERNEL, "cause").first())
        .with_columns(pl.col(KERNEL).str.head(_KERNEL_CHARS))
    )
    for part, derived, metric, records, kernel, cause in series.rows():
        arrival, kind = arrivals[part], SeriesKind.METRIC if derived else SeriesKind.COUNTER
        first = {"metric": metric, "kernel": kernel, "cause": cause}
        new = InvalidCount(kind, metric, arrival.layout.group, records, 0, first)
        found = batches[arrival.entry].sightings
        if (known := found.setdefault(new.key, new)) is not new:
            known.records += records


def _unexpected(cells: pl.DataFrame, expected: Sequence[Expected]) -> pl.DataFrame:
    series = cells.select(JOB, "metric").unique()
    patterns = {job_id: patterns_for(expected, job_id) for job_id in series[JOB].unique()}
    marks = [is_expected(metric, patterns[job_id]) for job_id, metric in series.rows()]
    declared = series.filter(pl.Series(marks, dtype=pl.Boolean))
    return cells.join(declared, on=[JOB, "metric"], how="anti", maintain_order="left")

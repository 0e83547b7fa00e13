"""Builds the report of `analyze` for one of the daemon's jobs."""

import polars as pl

from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.reports.analysis.choice import choose_metrics
from finitewatch.reports.analysis.report import Json, MetricValues, report_of
from finitewatch.reports.analysis.selection import By, Selection, SelectionError, matches
from finitewatch.stages.column_names import FIRST, JOB, SLICE
from finitewatch.stages.kernels.pooling import pool_kernels
from finitewatch.stages.state import Snapshot
from finitewatch.stages.totals.merging import merge_rows

_MAX_VALUES = 200_000


def job_report(snapshot: Snapshot, job_id: str, selection: Selection) -> Json:
    """Covers the job's window, and only the metrics that can be merged across batches."""
    source = snapshot.jobs[job_id].source
    rules = snapshot.catalog.rules_for(source.variables)
    rows = snapshot.tables["window"].filter(pl.col(JOB) == job_id).drop(JOB, SLICE)
    kernels = [name for name in rows[KERNEL].unique() if name is not None]
    if selection.kernels:
        kernels = [name for name in kernels if matches(name, selection.kernels)]
        rows = rows.filter(pl.col(KERNEL).is_in(pl.Series(kernels, dtype=pl.String).implode()))
    if rows.is_empty():
        raise SelectionError(f"job {job_id!r} has no records of such kernels")
    rows = rows[[each.name for each in rows if each.name == KERNEL or each.count()]]
    group = pl.lit(By.ALL.value).alias(KERNEL) if selection.by is By.ALL else pl.col(KERNEL)
    rows = pool_kernels(merge_rows(rows, [KERNEL]), [group], rules, source.variables).sort(FIRST)
    columns = [name[2:] for name in rows.columns if name.startswith("n:") and name[2] != "_"]
    chosen = choose_metrics(rules, columns, selection.metrics)
    names = [name for name in chosen if name not in rules.not_streamable]
    if rows.height * len(names) > _MAX_VALUES:
        raise SelectionError(
            f"that is more than {_MAX_VALUES:,} values; choose fewer kernels or metrics"
        )
    values = MetricValues(rows, rules, source.variables, names)
    invalid = snapshot.tables["invalid"].filter(pl.col(JOB) == job_id)
    invalid = invalid.group_by("metric", "kind", "cause").agg(pl.col("count").sum())
    report = report_of(values, rules, [{"group": name} for name in rows[KERNEL]], invalid)
    return report | {
        "gpu_model": source.gpu_model,
        "launches": int(rows["launches"].sum()),
        "kernels": len(kernels),
    }

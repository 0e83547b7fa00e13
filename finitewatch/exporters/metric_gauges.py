"""Chooses which of the packs' metrics get a series, and computes their values."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from finitewatch.packs.catalog import Catalog
from finitewatch.stages.names import FIRST, JOB, SLICE
from finitewatch.stages.policy import Policy
from finitewatch.stages.state import Snapshot
from finitewatch.stages.totals import merge_rows
from finitewatch.stages.window import metric_values
from finitewatch.wire.columns import KERNEL, QUANTITIES


@dataclass(frozen=True, slots=True)
class Gauges:
    # Job, kernel, metric, unit, value, and the kind if the value is invalid.
    rows: list[tuple[str, str | None, str, str, float, str | None]]
    omitted: int


def metric_gauges(snapshot: Snapshot, catalog: Catalog, policy: Policy) -> Gauges:
    """Jobs share the series evenly. A job's later kernels are pooled to fit its share."""
    per_job, total = policy.series("metrics")
    jobs = sum(1 for job in snapshot.jobs.values() if job.slices)
    share = max(1, min(per_job, total // max(1, jobs)))
    frames = list(_values(snapshot, catalog, share))
    if not frames:
        return Gauges([], 0)
    values = pl.concat(frames)
    kept = values.filter(pl.int_range(pl.len()).over(JOB) < share).head(total)
    return Gauges(kept.rows(), values.height - kept.height)


def _values(snapshot: Snapshot, catalog: Catalog, share: int) -> Iterator[pl.DataFrame]:
    alike: dict[str, list[str]] = defaultdict(list)
    for job_id, job in snapshot.jobs.items():
        alike[catalog.relevant(job.source.variables)].append(job_id)
    named = snapshot.tables["kernels"].select(JOB, KERNEL, _order=FIRST)
    for job_ids in alike.values():
        variables = snapshot.jobs[job_ids[0]].source.variables
        rules = catalog.rules_for(variables)
        units = {name: m.unit for name, m in rules.metrics.items() if name not in QUANTITIES}
        if not units:
            continue
        place = pl.col("_order").rank("dense").over(JOB)
        rows = (
            snapshot.tables["window"]
            .filter(pl.col(JOB).is_in(job_ids))
            .join(named, on=[JOB, KERNEL], how="left")
            .with_columns(pl.when(place < share // len(units)).then(KERNEL).alias(KERNEL))
            .drop(SLICE, "_order")
        )
        rows = merge_rows(rows, [JOB, KERNEL]).sort(FIRST)
        values = metric_values(rows, rules, variables) if rows.height else pl.DataFrame()
        if values.width:
            yield (
                pl.concat(
                    rows.select(
                        JOB,
                        KERNEL,
                        metric=pl.lit(name),
                        unit=pl.lit(units[name]),
                        value=values[name],
                    )
                    for name in values.columns
                )
                .unnest("value")
                .drop_nulls("value")
            )

"""Filters and sorts a frame of jobs, and finds the nodes and GPUs on which their faults began."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl

from finitewatch.protocol.exit_codes import LOST_PEER, STOPPED
from finitewatch.stages.outcomes import Outcome

Json = dict[str, Any]

ORIGIN = ("severity", "node", "gpu_uuid", "certain")  # of each incident in a job's `origins`
# A job's status is the severity of its gravest incident, or else says how it has gone.
STATUSES = ("critical", "warning", "failed", "lost", "no_data", "unknown", "ok")
FAULTS = ("nan", "failed", "lost")

_RUN = ["job_id", "first_seen"]
_NAMED_JOBS = 5


@dataclass(frozen=True, slots=True)
class Filters:
    """Each tuple has alternatives. An empty one matches every job."""

    since: datetime | None = None
    until: datetime | None = None
    find: str = ""
    severity: tuple[str, ...] = ()
    outcome: tuple[str, ...] = ()
    node: tuple[str, ...] = ()
    user: tuple[str, ...] = ()

    @property
    def has_past(self) -> bool:
        return bool(self.since or self.until)


def with_text(jobs: pl.DataFrame) -> pl.DataFrame:
    """Adds the text in which words are looked for. This is slow, so it is done once for a row."""
    text = ("job_id", "name", "user", pl.col("nodes").list.join("\n"))
    return jobs.with_columns(
        _text=pl.concat_str(text, separator="\n", ignore_nulls=True).str.to_lowercase()
    )


def searchable(jobs: pl.DataFrame) -> pl.DataFrame:
    """Adds the other columns that a search needs."""
    outcome = pl.col("outcome").fill_null(Outcome.UNKNOWN.value)
    is_empty = (pl.col("records") == 0) & (pl.col("tensor_records") == 0)
    status = (
        pl.when(~outcome.is_in([Outcome.RUNNING.value, Outcome.FINISHED.value]))
        .then(outcome)
        .when(is_empty)
        .then(pl.lit(Outcome.NO_DATA.value))
        .otherwise(pl.lit("ok"))
    )
    if jobs["nodes"].has_nulls():  # an earlier release kept none, but an incident names one
        named = pl.col("origins").list.eval(pl.element().struct["node"]).list.unique()
        jobs = jobs.with_columns(pl.coalesce("nodes", named))
    return jobs.with_columns(
        pl.col("first_seen").dt.truncate("1ms"),  # as in the API
        outcome,
        status=pl.coalesce("severity", status),
        _summary=pl.col("summary").str.to_lowercase(),
    )


def with_current(past: pl.DataFrame, current: pl.DataFrame) -> pl.DataFrame:
    """History lags behind the daemon's current jobs, so those replace its rows."""
    known = past[_RUN].with_row_index().join(current[_RUN], _RUN, "semi")["index"]
    rest = past.filter(~pl.int_range(pl.len()).is_in(known.implode()))
    return pl.concat([current, rest], how="diagonal_relaxed")


def matching(jobs: pl.DataFrame, filters: Filters) -> pl.DataFrame:
    words = filters.find.lower().split()
    texts = pl.col("_text", "_summary")
    conditions = [pl.any_horizontal(texts.str.contains(word, literal=True)) for word in words]
    if filters.since:
        is_running = pl.col("outcome") == Outcome.RUNNING.value
        conditions.append((pl.col("last_seen") >= filters.since) | is_running)
    if filters.until:
        conditions.append(pl.col("first_seen") <= filters.until)
    chosen = {"status": filters.severity, "outcome": filters.outcome, "user": filters.user}
    conditions += [pl.col(name).is_in(values) for name, values in chosen.items() if values]
    if filters.node:
        conditions.append(pl.any_horizontal(map(_ran_on, filters.node)))
    return jobs.filter(conditions) if conditions else jobs


def _ran_on(node: str) -> pl.Expr:
    return pl.col("nodes").list.contains(pl.lit(node))


def first_jobs(jobs: pl.DataFrame, limit: int | None, *, by_severity: bool) -> pl.DataFrame:
    """Newest first. By severity, that is among equals: open incidents, then early warnings."""
    keys = [-pl.col("first_seen").to_physical()]
    if by_severity:
        gravity = {status: min(index, 4) for index, status in enumerate(STATUSES)} | {"lost": 2}
        keys = [
            pl.col("status").replace_strict(gravity, return_dtype=pl.Int8),
            pl.col("incident_state").ne_missing("open"),
            pl.col("has_warning").ne_missing(True),
            *keys,
        ]
    return jobs[jobs.select(pl.arg_sort_by(keys, maintain_order=True)).to_series()[:limit]]


def faults_by_place(
    jobs: pl.DataFrame, least_jobs: int, limit: int | None
) -> dict[str, list[Json]]:
    """The nodes and the GPUs on which the faults of at least `least_jobs` jobs began."""
    faults = _faults(jobs)
    nodes, gpus = (_by(faults, key, least_jobs)[:limit] for key in ("node", "gpu_uuid"))
    ran = jobs["nodes"].explode().alias("node") if nodes.height else nodes["node"]
    totals = ran.filter(ran.is_in(nodes["node"].implode())).value_counts(name="all_jobs")
    nodes = nodes.join(totals, "node", "left", maintain_order="left")
    return {"nodes": nodes.to_dicts(), "gpus": gpus.to_dicts()}


def _faults(jobs: pl.DataFrame) -> pl.DataFrame:
    """Leaves out a fault that may have begun on another node, and a job that was stopped."""
    jobs = jobs.select(*_RUN, "last_seen", "origins", "failures", count=pl.col("nodes").list.len())
    origins, failures = (
        jobs.filter(pl.col(name).list.len() > 0).explode(name).unnest(name)
        for name in ("origins", "failures")
    )
    is_known = pl.col("certain") | (pl.col("count") == 1)
    is_lost = pl.col("exit_code").is_null() & pl.col("error").is_null()
    place = [*_RUN, "last_seen", "node", "gpu_uuid"]
    nans = origins.filter(pl.col("severity") == "critical", is_known)
    is_stopped = pl.col("exit_code").is_in(STOPPED).fill_null(False)
    others = failures.filter(~is_stopped, pl.col("error").ne_missing(LOST_PEER))
    kind = pl.when(is_lost).then(pl.lit("lost")).otherwise(pl.lit("failed"))
    # A job that died of a NaN has one fault, where the NaN began.
    others = others.join(nans, _RUN, "anti").select(*place, kind=kind)
    return pl.concat([nans.select(*place, kind=pl.lit("nan")), others])


def _by(faults: pl.DataFrame, key: str, least_jobs: int) -> pl.DataFrame:
    newest_first = faults.drop_nulls(key).sort("last_seen", descending=True)
    return (
        newest_first.unique([key, *_RUN], keep="first", maintain_order=True)
        .group_by(key)
        .agg(
            *([pl.col("node").first()] if key != "node" else []),
            pl.len().alias("jobs"),
            *((pl.col("kind") == kind).sum().alias(kind) for kind in FAULTS),
            pl.col("last_seen").first().dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ"),
            pl.col("job_id").head(_NAMED_JOBS).alias("job_ids"),
        )
        .filter(pl.col("jobs") >= least_jobs)
        .sort("jobs", "last_seen", key, descending=[True, True, False])
    )

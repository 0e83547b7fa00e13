"""One job's incidents and roofline from history, over all its time or a range."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from finitewatch.history.frames import read_frames
from finitewatch.history.manifest import DataFile
from finitewatch.history.revisions import MERGED
from finitewatch.history.rows import sums_from_rooflines, to_frame
from finitewatch.history.tables import KEYS, RECENCY, TIME, Table
from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.protocol.source import Source, decode_source
from finitewatch.reports.job_facts import facts_of
from finitewatch.reports.rank_map import RankMap
from finitewatch.reports.roofline.report import report_of, timestamp
from finitewatch.stages.column_names import FIRST
from finitewatch.stages.incidents.report import Findings, Json
from finitewatch.stages.kernels.quantities import complete_quantities
from finitewatch.stages.totals.merging import merge_rows

_FIRST_NS, _LAST_NS = (pl.col(name).dt.epoch("ns") for name in ("first_seen", "last_seen"))


@dataclass(frozen=True, slots=True)
class Span:
    since_ns: int = 0
    until_ns: int = 2**63 - 1

    def overlaps(self, first_ns: Any, last_ns: Any) -> Any:
        return (last_ns >= self.since_ns) & (first_ns <= self.until_ns)


class PastJob:
    """A job as history has it. Without a span, this is the latest run that had the id."""

    def __init__(self, folder: Path, job_id: str, span: Span | None) -> None:
        self._folder, self._job_id = folder, job_id
        runs = self._latest(Table.JOBS, Span()).sort("first_seen")
        within = runs.filter(span.overlaps(_FIRST_NS, _LAST_NS)) if span else runs
        self.exists = runs.height > 0
        if self.exists:
            run = (within if within.height else runs).tail(1)
            self._run = run.with_columns(since_ns=_FIRST_NS, until_ns=_LAST_NS).row(0, named=True)
            self._span = span or Span(self._run["since_ns"])

    @property
    def source(self) -> Source:
        return decode_source(self._run["source"].encode())

    def facts(self) -> Json:
        """With the job's totals of invalid values."""
        details = json.loads(self._run["details"])
        totals = {key: details.get(key, []) for key in ("invalid_values", "tensor_invalid_values")}
        return facts_of(self._run, self._run["since_ns"], self._run["until_ns"]) | totals

    def findings(self) -> Findings:
        found = self._latest(Table.INCIDENTS, Span(self._span.since_ns))
        found = found.filter(self._span.overlaps(_FIRST_NS, _LAST_NS), pl.col("state") != MERGED)
        worst_first = [pl.col("state") == "recovered", pl.col("severity") != "critical", -_FIRST_NS]
        incidents = tuple(map(json.loads, found.sort(worst_first)["report"]))
        details = json.loads(self._run["details"])
        stragglers = tuple(details.get("stragglers", ()))
        return Findings(details["training"], details["headroom"], incidents, (), stragglers)

    def rank_map(self) -> RankMap | None:
        stored = json.loads(self._run["details"]).get("rank_map")
        return RankMap.from_json(stored) if stored else None

    def rows(self, table: Table) -> Iterator[pl.DataFrame]:
        """Of a table that has no revisions, in the time of the run."""
        run = Span(self._run["since_ns"], self._run["until_ns"])
        is_within = pl.col(TIME).dt.epoch("ns").is_between(run.since_ns, run.until_ns)
        return (frame.filter(is_within) for frame in self._frames(table, run))

    def roofline(self, catalog: Catalog) -> Json:
        source, sums = self.source, sums_from_rooflines(_empty(Table.ROOFLINES))
        times: list[int] = []
        for frame in self._frames(Table.ROOFLINES, self._span):
            frame = frame.filter(self._span.overlaps(_FIRST_NS, _LAST_NS))
            if frame.height:
                times += frame.select(_FIRST_NS.min(), _LAST_NS.max()).row(0)
                more = sums_from_rooflines(frame)
                sums = merge_rows(pl.concat([sums, more], how="diagonal_relaxed"), [KERNEL])
        rules = catalog.rules_for(source.variables)
        sums = complete_quantities(sums.sort(FIRST), rules, source.variables)
        report = report_of(sums, source, catalog, self.findings())
        if times:
            report["window"] |= {"start": timestamp(min(times)), "end": timestamp(max(times))}
        elif self._run["records"]:
            report["warnings"].append(
                "history has none of this job's kernels in that time; they may have expired"
            )
        return report

    def _latest(self, table: Table, span: Span) -> pl.DataFrame:
        frame = pl.concat([_empty(table), *self._frames(table, span)], how="diagonal_relaxed")
        return frame.sort(RECENCY).unique(KEYS[table], keep="last")

    def _frames(self, table: Table, span: Span) -> Iterator[pl.DataFrame]:
        def wanted(file: DataFile) -> bool:
            return bool(file.table is table and span.overlaps(file.first_ns, file.last_ns))

        return read_frames(self._folder, wanted, {"job_id": self._job_id})


def _empty(table: Table) -> pl.DataFrame:
    return to_frame(table, [])

"""What the stages remember, and the view of it that exporters get."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import polars as pl

from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.protocol.source import Variable
from finitewatch.stages.column_names import FIRST, JOB, NODE, SLICE, TRAITS
from finitewatch.stages.incidents.report import Findings
from finitewatch.stages.incidents.state import IncidentState
from finitewatch.stages.jobs import Job, JobRegistry
from finitewatch.stages.policy import Policy
from finitewatch.stages.recent import SCHEMAS, RecentRecords


@dataclass(slots=True)
class Ledger:
    """The part of the state that is no table."""

    at_ns: int = 0
    watched_ns: int = 0
    next_record: int = 0
    next_entry: int = 0
    packs: str = ""  # the fingerprint of the formulas behind the window table
    roster: JobRegistry = field(default_factory=JobRegistry)
    counts: dict[str, int] = field(default_factory=dict)  # daemon-wide, as "what:label"
    watches: dict[str, IncidentState] = field(default_factory=dict)
    noticed: dict[str, set[str]] = field(default_factory=dict)  # job -> "cause:metric"

    def count(self, key: str, amount: int = 1) -> None:
        self.counts[key] = self.counts.get(key, 0) + amount


def _table(text: tuple[str, ...], integers: tuple[str, ...]) -> pl.DataFrame:
    schema = dict.fromkeys((JOB, *text), pl.String) | dict.fromkeys((FIRST, *integers), pl.Int64)
    return pl.DataFrame(schema=schema)


def empty_tables() -> dict[str, pl.DataFrame]:
    return {
        "window": _table((KERNEL,), (SLICE, TRAITS, "launches")),
        "kernels": _table((KERNEL,), ("launches",)),
        "nodes": _table((NODE,), ("records", "dropped")),
        "invalid": _table((NODE, "metric", "kind", "cause"), ("count",)),
        "causes": _table((KERNEL, "metric", "kind", "cause"), ("count",)),
        "absent": _table((NODE, "metric"), ("count",)),
        "tensors": _table((NODE, "phase", "kind"), ("count",)).cast({"count": pl.Float64}),
    }


@dataclass(slots=True)
class State:
    ledger: Ledger = field(default_factory=Ledger)
    tables: dict[str, pl.DataFrame] = field(default_factory=empty_tables)
    # Not committed: history has these records too.
    recent: dict[str, RecentRecords] = field(
        default_factory=lambda: {name: RecentRecords() for name in SCHEMAS}
    )


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Never changes, so any thread may take its time over it."""

    at_ns: int
    jobs: Mapping[str, Job]
    counts: Mapping[str, int]
    tables: Mapping[str, pl.DataFrame]
    recent: Mapping[str, tuple[pl.DataFrame, ...]]
    findings: Mapping[str, Findings]  # also of expired jobs that had incidents
    entries: int  # of the journal so far
    catalog: Catalog  # what the tables were computed with
    policy: Policy

    def alike(self, job_ids: Iterable[str]) -> list[tuple[Mapping[str, Variable], list[str]]]:
        """Groups the jobs whose records are evaluated in the same way."""
        groups: dict[str, list[str]] = defaultdict(list)
        for job_id in job_ids:
            groups[self.catalog.relevant(self.jobs[job_id].source.variables)].append(job_id)
        return [(self.jobs[group[0]].source.variables, group) for group in groups.values()]

"""Holds accepted batches until there are enough to be worth a pass, then adds them to the state."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl
import pyarrow.compute as pc

from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.protocol.batches import encode_batch
from finitewatch.protocol.kernel_records import BYTES, DURATION, FLOPS, KERNEL
from finitewatch.protocol.record_types import KERNELS
from finitewatch.protocol.source import Source
from finitewatch.stages.column_names import FIRST, JOB, NODE, PROVENANCE
from finitewatch.stages.keeper import Keeper, SetAside
from finitewatch.stages.kernels import notices
from finitewatch.stages.kernels.aggregate import count_invalid
from finitewatch.stages.kernels.batch import BatchRunner, KernelBatch, KernelResults, Shape
from finitewatch.stages.kernels.evidence import KernelEvidence, add_sightings
from finitewatch.stages.kernels.notices import Notice
from finitewatch.stages.policy import Policy
from finitewatch.stages.recent import SCHEMAS
from finitewatch.stages.state import State
from finitewatch.stages.totals.bounded import TotalsMerger, limit_rows

_MAX_PENDING_ROWS = 65_536
_MAX_PENDING_CELLS = 1 << 21  # each may become a row of the quarantine
_MAX_NOTICES_PER_JOB = 500
_LIFETIME = [JOB, KERNEL, FIRST, "launches"] + [
    f"{statistic}:{name}"
    for name in (DURATION, FLOPS, *BYTES.values())
    for statistic in ("n", "sum")
]


class Tally:
    def __init__(
        self,
        state: State,
        catalog: Catalog,
        policy: Policy,
        sightings: dict[int, KernelEvidence],
        keeper: Keeper | None,
    ) -> None:
        self._keeper = keeper
        self._sightings = sightings
        self._expected = policy.expected
        self._tensor_rows: list[tuple[str, str, int, str, str, float]] = []
        self._state = state
        self._adders: dict[str, TotalsMerger] = {}
        for name, bound in policy.bounds().items():  # which may have been lowered
            state.tables[name] = limit_rows(state.tables[name], bound)
            self._adders[name] = TotalsMerger(bound.keys, bound)
        self._recent_bytes = policy.recent_bytes // len(SCHEMAS)
        self._runner = BatchRunner(catalog)
        self._pending: dict[Shape, list[KernelBatch]] = defaultdict(list)
        self._pending_rows = self._pending_cells = 0
        self._node_rows: list[tuple[str, str, int, int, int]] = []
        self._notices: list[Notice] = []

    def add_batch(self, arrival: KernelBatch) -> None:
        shape, table = self._runner.shape(arrival), arrival.table
        cells = table.num_columns + _longest_entry(arrival) // 64
        step = max(1, _MAX_PENDING_CELLS // cells)
        for start in range(0, table.num_rows, step):
            part = arrival
            if table.num_rows > step:
                first = arrival.first_record + start
                part = replace(arrival, table=table.slice(start, step), first_record=first)
            self._pending[shape].append(part)
            self._pending_rows += part.table.num_rows
            self._pending_cells += part.table.num_rows * cells
            if self._pending_rows >= _MAX_PENDING_ROWS or self._pending_cells >= _MAX_PENDING_CELLS:
                self.settle()

    def add_node(self, source: Source, order: int, *, records: int = 0, dropped: int = 0) -> None:
        self._node_rows.append((source.job_id, source.node, order, records, dropped))

    def add_tensor_totals(
        self, source: Source, order: int, totals: Sequence[tuple[str, str, float]]
    ) -> None:
        self._tensor_rows += [(source.job_id, source.node, order, *total) for total in totals]

    def set_aside(self, batch: SetAside) -> None:
        self._state.ledger.count("records:set_aside", batch.rows)
        if self._keeper:
            self._keeper.keep_set_aside(batch)
        if batch.source.job_id in self._state.ledger.roster.jobs:
            text = f"set aside {batch.rows} records: {batch.why}"
            self._notice(Notice(batch.source.job_id, "", "set_aside", text))

    def keep_rows(self, tables: Sequence[str], condition: pl.Expr) -> None:
        self.settle()
        for name in tables:
            self._state.tables[name] = self._state.tables[name].filter(condition.fill_null(True))

    def take_notices(self) -> list[Notice]:
        taken, self._notices = self._notices, []
        return taken

    def settle(self) -> None:
        pending, self._pending = self._pending, defaultdict(list)
        self._pending_rows = self._pending_cells = 0
        additions: dict[str, list[pl.DataFrame]] = defaultdict(list)
        found: list[tuple[int, Notice]] = []
        for shape, group in pending.items():
            for arrivals, outcome in self._outcomes(shape, group):
                self._account(arrivals, outcome)
                if self._keeper:
                    self._keeper.keep_kernels(arrivals, outcome)
                add_sightings(self._sightings, arrivals, outcome, self._expected)
                found += self._find_notices(arrivals, outcome)
                kernels = outcome.sums.kernels
                additions["window"].append(kernels)
                additions["kernels"].append(kernels[[c for c in _LIFETIME if c in kernels]])
                additions["invalid"].append(outcome.sums.invalid)
                if outcome.sums.invalid.height:
                    additions["causes"].append(count_invalid(outcome.filtered.quarantine, KERNEL))
                additions["absent"].append(outcome.absent)
        if self._node_rows:
            schema = [JOB, NODE, FIRST, "records", "dropped"]
            additions["nodes"].append(pl.DataFrame(self._node_rows, schema, orient="row"))
            self._node_rows = []
        if self._tensor_rows:
            schema = [JOB, NODE, FIRST, "phase", "kind", "count"]
            additions["tensors"].append(pl.DataFrame(self._tensor_rows, schema, orient="row"))
            self._tensor_rows = []
        tables = self._state.tables
        for name, frames in additions.items():
            tables[name] = self._adders[name].add(tables[name], frames)
        for _, notice in sorted(found, key=lambda pair: (pair[0], pair[1].metric)):
            self._notice(notice)

    def _outcomes(
        self, shape: Shape, arrivals: list[KernelBatch]
    ) -> Iterator[tuple[list[KernelBatch], KernelResults]]:
        """A batch that a stage cannot handle is set aside, and takes no other with it."""
        try:
            outcome = self._runner.run(shape, arrivals)
        except (Exception, pl.exceptions.PanicException) as error:
            if len(arrivals) > 1:
                middle = len(arrivals) // 2
                yield from self._outcomes(shape, arrivals[:middle])
                yield from self._outcomes(shape, arrivals[middle:])
                return
            source, at_ns, table = arrivals[0].source, arrivals[0].at_ns, arrivals[0].table
            content, why = encode_batch(table).to_pybytes(), failure(error)
            self.set_aside(SetAside(source, at_ns, KERNELS, len(table), content, why))
        else:
            yield arrivals, outcome

    def _account(self, arrivals: Sequence[KernelBatch], outcome: KernelResults) -> None:
        ledger = self._state.ledger
        by_job = Counter[str]()
        for arrival in arrivals:
            rows = arrival.table.num_rows
            by_job[arrival.source.job_id] += rows
            self.add_node(arrival.source, ledger.next_entry, records=rows)
        for job_id, rows in by_job.items():
            job = ledger.roster.jobs[job_id]
            ledger.roster.jobs[job_id] = replace(job, records=job.records + rows)
            ledger.count("records:processed", rows)
        filtered = outcome.filtered
        for which, frame in (
            ("clean", filtered.clean[[JOB, *PROVENANCE, *outcome.plan.public]]),
            ("quarantine", filtered.quarantine[[JOB, *SCHEMAS["quarantine"]]]),
        ):
            ledger.count(
                f"evicted:{which}", self._state.recent[which].add(frame, self._recent_bytes)
            )

    def _find_notices(
        self, arrivals: Sequence[KernelBatch], outcome: KernelResults
    ) -> Iterator[tuple[int, Notice]]:
        cells = notices.first_cells(outcome.filtered.quarantine)
        keys = cells.select(JOB, "metric", "cause").iter_rows()
        news = pl.Series([self._is_news(*key) for key in keys], dtype=pl.Boolean)
        yield from notices.describe_cells(cells.filter(news), outcome.plan)
        firsts = {arrival.source.job_id: arrival.first_record for arrival in reversed(arrivals)}
        for job_id, first in firsts.items():
            yield from ((first, hint) for hint in notices.describe_hints(job_id, outcome.plan))

    def _is_news(self, job_id: str, metric: str, cause: str) -> bool:
        noticed = self._state.ledger.noticed.get(job_id, set())
        return len(noticed) < _MAX_NOTICES_PER_JOB and f"{cause}:{metric}" not in noticed

    def _notice(self, notice: Notice) -> None:
        if not self._is_news(notice.job_id, notice.metric, notice.cause):
            return
        noticed = self._state.ledger.noticed.setdefault(notice.job_id, set())
        noticed.add(f"{notice.cause}:{notice.metric}")
        self._notices.append(notice)
        if len(noticed) == _MAX_NOTICES_PER_JOB:
            text = f"that makes {len(noticed)} warnings; further causes are counted, not logged"
            self._notices.append(Notice(notice.job_id, "", "too_many", text))


def failure(error: BaseException) -> str:
    return f"a stage could not handle them: {error!r:.500}"


def _longest_entry(arrival: KernelBatch) -> int:
    """A dictionary's entry is sent once, and takes its bytes again in every row once decoded."""
    coded = map(arrival.table.column, arrival.layout.dictionaries)
    entries = (chunk.dictionary for column in coded for chunk in column.chunks)
    return max((pc.max(pc.binary_length(each)).as_py() or 0 for each in entries), default=0)

"""Processes kernel records: decodes them, runs `batch.py` on them, and adds up the results.

Polars costs about the same for ten records as for ten thousand. So batches with the same columns
are run together, in a pass, and a pass is bounded only to limit its memory.
"""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import polars as pl
import pyarrow.compute as pc

from finitewatch.metrics.packs.architectures import with_assumed
from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.protocol.batches import decode_batch, encode_batch
from finitewatch.protocol.kernel_records import BYTES, DURATION, FLOPS, KERNEL
from finitewatch.protocol.record_types import KERNELS
from finitewatch.stages.column_names import FIRST, JOB, NODE, PROVENANCE, SLICE
from finitewatch.stages.incidents.evidence import Evidence
from finitewatch.stages.kernels.aggregate import count_invalid
from finitewatch.stages.kernels.batch import BatchRunner, KernelBatch, KernelResults, Shape
from finitewatch.stages.kernels.evidence import add_evidence
from finitewatch.stages.kernels.first_invalid import find_notices
from finitewatch.stages.kernels.layouts import LayoutCache
from finitewatch.stages.message import Message
from finitewatch.stages.notices import Notice, once
from finitewatch.stages.policy import Policy
from finitewatch.stages.recent import SCHEMAS
from finitewatch.stages.set_aside import STAGE_ERRORS, SetAside, describe_failure, set_aside
from finitewatch.stages.state import State
from finitewatch.stages.totals.tables import Totals

_Output = KernelResults | SetAside | Notice

_MAX_PASS_ROWS = 65_536
_MAX_PASS_CELLS = 1 << 21  # each cell may become a row of the quarantine
_TEXT_BYTES_PER_CELL = 64
_LIFETIME_COLUMNS = [JOB, KERNEL, FIRST, "launches"] + [
    f"{statistic}:{name}"
    for name in (DURATION, FLOPS, *BYTES.values())
    for statistic in ("n", "sum")
]


class KernelStage:
    def __init__(self, catalog: Catalog, policy: Policy) -> None:
        self._policy = policy
        self._runner = BatchRunner(catalog)
        self._layouts = LayoutCache()

    def process(
        self, state: State, totals: Totals, messages: Sequence[Message]
    ) -> Generator[_Output, None, dict[int, Evidence]]:
        evidence: dict[int, Evidence] = {}
        waiting = _Pass()
        for message in messages:
            batch, has_closed_slice = self._decode(state, message)
            evidence[message.number] = Evidence(records={batch.layout.group: message.rows})
            if has_closed_slice:
                yield from self._run(state, totals, waiting.take(), evidence)
                _drop_old_slice(state, totals, message.source.job_id)
            for part, cells in _split(batch):
                waiting.add(self._runner.shape(batch), part, cells)
                if waiting.is_full:
                    yield from self._run(state, totals, waiting.take(), evidence)
                    totals.merge()
        yield from self._run(state, totals, waiting.take(), evidence)
        return evidence

    def _decode(self, state: State, message: Message) -> tuple[KernelBatch, bool]:
        """Returns the batch, and whether it has pushed a slice out of its job's window."""
        table, source = decode_batch(message.body), message.source
        layout = self._layouts.of(message.body, table)
        known = state.registry.jobs[source.job_id].source.variables
        variables = with_assumed(source.variables, layout.names, known)
        source = source if variables == source.variables else replace(source, variables=variables)
        index, has_closed = state.registry.assign_slice(source, message.at_ns, self._policy)
        first, state.next_record = state.next_record, state.next_record + message.rows
        batch = KernelBatch(table, source, message.at_ns, index, first, message.number, layout)
        return batch, has_closed

    def _run(
        self,
        state: State,
        totals: Totals,
        waiting: dict[Shape, list[KernelBatch]],
        evidence: dict[int, Evidence],
    ) -> Iterator[_Output]:
        notices: list[tuple[int, Notice]] = []
        for shape, batches in waiting.items():
            for results in self._results(shape, batches):
                if isinstance(results, SetAside):
                    yield from set_aside(state, results)
                    continue
                _count_records(state, results, self._policy.recent_bytes // len(SCHEMAS))
                _add_totals(totals, results)
                add_evidence(evidence, results, self._policy.expected)
                notices += find_notices(results, state.noticed)
                yield results
        for _, notice in sorted(notices, key=lambda pair: (pair[0], pair[1].metric)):
            yield from once(state.noticed, notice)

    def _results(
        self, shape: Shape, batches: list[KernelBatch]
    ) -> Iterator[KernelResults | SetAside]:
        """If a run fails, each half is tried alone, so only the batch at fault is set aside."""
        try:
            results = self._runner.run(shape, batches)
        except STAGE_ERRORS as error:
            if len(batches) > 1:
                middle = len(batches) // 2
                yield from self._results(shape, batches[:middle])
                yield from self._results(shape, batches[middle:])
                return
            source, at_ns, table = batches[0].source, batches[0].at_ns, batches[0].table
            content, why = encode_batch(table).to_pybytes(), describe_failure(error)
            yield SetAside(source, at_ns, KERNELS.name, len(table), content, why)
        else:
            yield results


class _Pass:
    """The batches that will be run together."""

    def __init__(self) -> None:
        self._batches: dict[Shape, list[KernelBatch]] = defaultdict(list)
        self._rows = self._cells = 0

    @property
    def is_full(self) -> bool:
        return self._rows >= _MAX_PASS_ROWS or self._cells >= _MAX_PASS_CELLS

    def add(self, shape: Shape, batch: KernelBatch, cells: int) -> None:
        self._batches[shape].append(batch)
        self._rows += batch.table.num_rows
        self._cells += cells

    def take(self) -> dict[Shape, list[KernelBatch]]:
        batches, self._batches = self._batches, defaultdict(list)
        self._rows = self._cells = 0
        return batches


def _split(batch: KernelBatch) -> Iterator[tuple[KernelBatch, int]]:
    """Parts that each fit in a pass, with their number of cells."""
    table = batch.table
    width = table.num_columns + _longest_dictionary_entry(batch) // _TEXT_BYTES_PER_CELL
    step = max(1, _MAX_PASS_CELLS // width)
    if table.num_rows <= step:
        yield batch, table.num_rows * width
        return
    for start in range(0, table.num_rows, step):
        part = table.slice(start, step)
        yield replace(batch, table=part, first_record=batch.first_record + start), len(part) * width


def _longest_dictionary_entry(batch: KernelBatch) -> int:
    """An entry is sent once, but once decoded it takes its bytes in every row that uses it."""
    coded = map(batch.table.column, batch.layout.dictionaries)
    entries = (chunk.dictionary for column in coded for chunk in column.chunks)
    return max((pc.max(pc.binary_length(each)).as_py() or 0 for each in entries), default=0)


def _drop_old_slice(state: State, totals: Totals, job_id: str) -> None:
    previous = state.registry.jobs[job_id].slices[0].index
    totals.keep_rows("window", (pl.col(JOB) != job_id) | (pl.col(SLICE) == previous))


def _count_records(state: State, results: KernelResults, recent_bytes: int) -> None:
    by_job = Counter[str]()
    for batch in results.batches:
        by_job[batch.source.job_id] += batch.table.num_rows
    for job_id, rows in by_job.items():
        job = state.registry.jobs[job_id]
        state.registry.jobs[job_id] = replace(job, records=job.records + rows)
        state.count("records:processed", rows)
    for which, frame in (
        ("clean", results.filtered.clean[[JOB, *PROVENANCE, *results.plan.public]]),
        ("quarantine", results.filtered.quarantine[[JOB, *SCHEMAS["quarantine"]]]),
    ):
        state.count(f"evicted:{which}", state.recent[which].add(frame, recent_bytes))


def _add_totals(totals: Totals, results: KernelResults) -> None:
    kernels = results.sums.kernels
    totals.add("window", kernels)
    totals.add("kernels", kernels[[name for name in _LIFETIME_COLUMNS if name in kernels]])
    totals.add("invalid", results.sums.invalid)
    if results.sums.invalid.height:
        totals.add("causes", count_invalid(results.filtered.quarantine, KERNEL))
    totals.add("absent", results.absent)
    totals.add_rows(
        "nodes",
        (JOB, NODE, FIRST, "records", "dropped"),
        [(b.source.job_id, b.source.node, b.message, b.table.num_rows, 0) for b in results.batches],
    )

"""Processes tensor records: counts their invalid values, and extracts the evidence in them."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.protocol.batches import decode_batch
from finitewatch.protocol.record_types import TENSORS
from finitewatch.stages.column_names import FIRST, JOB, NODE
from finitewatch.stages.incidents.evidence import Evidence
from finitewatch.stages.incidents.expected import patterns_for
from finitewatch.stages.message import Message
from finitewatch.stages.notices import Notice
from finitewatch.stages.policy import Policy
from finitewatch.stages.set_aside import STAGE_ERRORS, SetAside, describe_failure, set_aside
from finitewatch.stages.state import State
from finitewatch.stages.tensors.few_rows import summarize
from finitewatch.stages.totals.tables import Totals


@dataclass(frozen=True, slots=True)
class TensorResults:
    message: Message
    table: pa.Table


class TensorStage:
    def __init__(self, _catalog: Catalog, policy: Policy) -> None:
        self._expected = policy.expected

    def process(
        self, state: State, totals: Totals, messages: Sequence[Message]
    ) -> Generator[TensorResults | SetAside | Notice, None, dict[int, Evidence]]:
        evidence, counts = {}, []
        for message in messages:
            source, rows = message.source, message.rows
            try:
                table = decode_batch(message.body)
                summary = summarize(table, patterns_for(self._expected, source.job_id))
            except STAGE_ERRORS as error:
                why = describe_failure(error)
                batch = SetAside(source, message.at_ns, TENSORS.name, rows, message.body, why)
                yield from set_aside(state, batch)
                continue
            job = state.registry.jobs[source.job_id]
            state.registry.jobs[source.job_id] = replace(
                job, tensor_records=job.tensor_records + rows
            )
            state.count("records:processed", rows)
            evidence[message.number] = summary.evidence
            counts += [(source.job_id, source.node, message.number, *n) for n in summary.counts]
            yield TensorResults(message, table)
        totals.add_rows("tensors", (JOB, NODE, FIRST, "phase", "kind", "count"), counts)
        return evidence

"""Batches that the daemon acknowledged but cannot process. History keeps them as they came."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from finitewatch.protocol.source import Source
from finitewatch.stages.notices import Notice, once
from finitewatch.stages.state import State

# A stage sets a batch aside on any of these. A panic inside Polars is not an Exception.
STAGE_ERRORS = (Exception, pl.exceptions.PanicException)


@dataclass(frozen=True, slots=True)
class SetAside:
    source: Source
    at_ns: int
    type: str  # the name of its record type
    rows: int
    content: bytes  # an Arrow IPC stream
    why: str


def set_aside(state: State, batch: SetAside) -> Iterator[SetAside | Notice]:
    state.count("records:set_aside", batch.rows)
    yield batch
    if batch.source.job_id in state.registry.jobs:
        text = f"set aside {batch.rows} records: {batch.why}"
        yield from once(state.noticed, Notice(batch.source.job_id, "", "set_aside", text))


def describe_failure(error: BaseException) -> str:
    return f"a stage could not handle them: {error!r:.500}"

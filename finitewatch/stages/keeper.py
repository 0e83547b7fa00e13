"""Where the stages hand what outlasts them. It is told of each record exactly once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from finitewatch.protocol.record_types import RecordType
from finitewatch.protocol.source import Source
from finitewatch.stages.incidents.state import EntryContext
from finitewatch.stages.kernels.batch import KernelBatch, KernelResults
from finitewatch.stages.state import Snapshot


@dataclass(frozen=True, slots=True)
class SetAside:
    """A batch that was acknowledged and could not be processed."""

    source: Source
    at_ns: int
    type: RecordType
    rows: int
    content: bytes  # an Arrow IPC stream
    why: str


class Keeper(Protocol):
    def keep_kernels(self, arrivals: Sequence[KernelBatch], outcome: KernelResults) -> None: ...

    def keep_tensors(self, heard: EntryContext, table: pa.Table) -> None: ...

    def keep_set_aside(self, batch: SetAside) -> None: ...

    def note(self, snapshot: Snapshot) -> None:
        """Called after each pass, and before any job is forgotten."""

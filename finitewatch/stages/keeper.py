"""Where the stages hand what outlasts them. It is told of each record exactly once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from finitewatch.stages.batch import Arrival, Outcome
from finitewatch.stages.incidents.watch import Heard
from finitewatch.stages.state import Snapshot
from finitewatch.wire.messages import MessageType
from finitewatch.wire.source import Source


@dataclass(frozen=True, slots=True)
class SetAside:
    """A batch that was acknowledged and could not be processed."""

    source: Source
    at_ns: int
    type: MessageType
    rows: int
    content: bytes  # an Arrow IPC stream
    why: str


class Keeper(Protocol):
    def keep_kernels(self, arrivals: Sequence[Arrival], outcome: Outcome) -> None: ...

    def keep_tensors(self, heard: Heard, table: pa.Table) -> None: ...

    def keep_set_aside(self, batch: SetAside) -> None: ...

    def note(self, snapshot: Snapshot) -> None:
        """Called after each pass, and before any job is forgotten."""

"""What every reader gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from finitewatch.wire.source import Ceilings, Variable


@dataclass(frozen=True, slots=True)
class Machine:
    node: str | None = None
    gpu_model: str | None = None
    variables: dict[str, Variable] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Capture:
    name: str
    machine: Machine
    ceilings: Ceilings | None
    tables: Callable[[], Iterator[pa.Table]]  # reads the kernel records anew at each call
    remarks: tuple[str, ...] = ()  # what is missing, for the user to hear

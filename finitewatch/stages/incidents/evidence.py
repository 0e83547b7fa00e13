"""What the incident rules need of a batch of tensor records."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from finitewatch.protocol.tensor_records import KINDS, Role
from finitewatch.stages.incidents.invalid_rates import InvalidCount
from finitewatch.stages.incidents.ranks import TensorInfo

MAX_SECONDS = 1e9
PLACE = ("step", "phase", "model", "module", "module_type", "tensor", "dtype")
TENSOR_INFO = (
    *("role", "turn", "order", *PLACE, "op", "file", "line", *KINDS, "elements"),
    *("note", "capture"),
)
HEADROOM = ("headroom", "abs_max", "dtype", "module", "tensor")
NAMED_ROLES = [role.value for role in Role if role is not Role.COUNTED]


@dataclass(frozen=True, slots=True)
class Steps:
    turn: int  # the latest, which the next three describe
    step: int
    source: str
    loss_scale: float | None
    headroom: TensorInfo | None
    spans: list[tuple[int, int, int, int]]
    skipped: int
    seconds: float
    profiled_seconds: float


@dataclass(frozen=True, slots=True)
class Fault:
    first_turn: int
    first_step: int
    last_turn: int
    last_step: int
    bad_losses: int
    first_bad_loss_step: int | None
    skips: int
    damaged: int
    least_scale: float | None
    sites: list[TensorInfo]


@dataclass(slots=True)
class Evidence:
    steps: Steps | None = None
    faults: list[Fault] = field(default_factory=list)
    totals: list[tuple[str, str, float]] = field(default_factory=list)  # phase, kind, count
    groups: dict[str, int] = field(default_factory=dict)
    sightings: list[InvalidCount] = field(default_factory=list)
    observed_headroom: dict[str, TensorInfo] = field(default_factory=dict)
    blind_spots: list[str] = field(default_factory=list)


def pick(row: Mapping[str, Any], names: tuple[str, ...]) -> TensorInfo:
    return {name: row.get(name) for name in names}

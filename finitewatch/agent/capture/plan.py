"""The files that `finitewatch replay` and the replayed job exchange: a plan and its outcome."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

_OUTCOME = "outcome.json"


@dataclass(frozen=True, slots=True)
class Plan:
    folder: str  # of the captured step
    rank: int  # the rank that made the first invalid value
    world_size: int
    is_replicated: bool
    device: str
    phase: str  # the phase in which the job's fault began
    at_step: int | None  # the step to replace with the captured one; None for the first

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))


@dataclass(frozen=True, slots=True)
class Outcome:
    origin: dict[str, Any] | None  # as a tensor record; None if the step had no fault
    is_scaler_overflow: bool  # the only fault is an overflow that a new loss scaler expects
    gaps: list[str]  # what could not be restored
    loss_gaps: list[str]  # the same, for what only the loss reads
    drew_random_numbers: bool
    has_other_generator: bool  # the step used a random generator that was not restored

    def write(self, plan_path: Path) -> None:
        partial = plan_path.with_name("outcome.partial")
        partial.write_text(json.dumps(asdict(self)))
        partial.replace(plan_path.with_name(_OUTCOME))

    @classmethod
    def read(cls, plan_path: Path) -> Self | None:
        path = plan_path.with_name(_OUTCOME)
        return cls(**json.loads(path.read_text())) if path.exists() else None

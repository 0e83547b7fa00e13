"""Whether a replay has reproduced a captured fault.

`not_reproduced` points at the hardware, so anything else that could explain the difference makes
the result `inconclusive`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from finitewatch.agent.capture.folder import Description
from finitewatch.agent.capture.plan import Outcome
from finitewatch.protocol.tensor_records import PHASES


class Result(StrEnum):
    REPRODUCED = "reproduced"
    NOT_REPRODUCED = "not_reproduced"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True, slots=True)
class Verdict:
    result: Result
    reason: str
    origin: dict[str, Any] | None = None  # in the replay


def verdict_of(ranks: Sequence[Description], outcome: Outcome, *, is_at_its_step: bool) -> Verdict:
    """`ranks` begins with the origin's rank. `is_at_its_step`: the earlier steps were run too."""
    before, now = ranks[0].origin, outcome.origin
    if outcome.is_scaler_overflow or (now and now["role"] != "origin"):
        now = None
    if now is not None:
        is_later = PHASES.index(now["phase"]) > PHASES.index(before["phase"])
        if is_later or (before["phase"] == "optimizer" != now["phase"]):
            reason = f"The step went wrong {_where(now)}, but the job's had {_where(before)}."
            return Verdict(Result.INCONCLUSIVE, reason, now)
        reason = f"The step went wrong again, {_where(now)}."
        if _where(now) != _where(before):
            reason += f" In the job it was first seen {_where(before)}."
        return Verdict(Result.REPRODUCED, reason, now)
    if doubts := list(dict.fromkeys(_doubts(ranks, outcome))):
        return Verdict(Result.INCONCLUSIVE, f"The step stayed finite, but {'; and '.join(doubts)}.")
    others = ["the compiler"] * ranks[0].has_own_random_numbers
    others += ["Python state outside the model"] * (not is_at_its_step)
    reason = (
        "With the same batch, weights and random numbers the step stayed finite. "
        "The fault was transient, as one of the hardware or a race is"
    )
    return Verdict(
        Result.NOT_REPRODUCED,
        reason + (f", or it comes from {' or '.join(others)}." if others else "."),
    )


def _doubts(ranks: Sequence[Description], outcome: Outcome) -> Iterator[str]:
    first = ranks[0]
    phase = first.origin["phase"]
    if outcome.has_other_generator or (
        outcome.drew_random_numbers and first.has_own_random_numbers
    ):
        yield "it drew other random numbers than the job did"
    yield from first.gaps
    yield from outcome.gaps
    if phase not in ("input", "forward"):
        yield from outcome.loss_gaps
    if phase == "optimizer":
        yield "the optimizer's state is not captured"
    if outcome.is_scaler_overflow and phase == "backward":
        yield "the loss scale was not the job's"
    if first.origin["role"] != "origin":
        yield "the rank that made the value has no capture here"
    elif outcome.origin and not outcome.is_scaler_overflow:
        yield "another rank sent invalid values"
    if not first.is_replicated and len(ranks) < first.world_size:
        yield f"only {len(ranks)} of {first.world_size} ranks have a capture here"
    if first.has_own_random_numbers and first.origin.get("op"):
        yield "the fault did recur inside the job, so it needs something that was not captured"


def _where(origin: dict[str, Any]) -> str:
    places = {"input": "in its input", "loss": "in the loss", "optimizer": "in the update"}
    place = places.get(origin["phase"], f"in the {origin['phase']} pass")
    return f"{place} of {origin['module']}" if origin.get("module") else place

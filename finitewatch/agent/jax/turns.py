"""Groups the calls of jitted functions into turns, and numbers them."""

import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from finitewatch.agent.jax.program import Program
from finitewatch.agent.jax.scopes import is_of_job
from finitewatch.agent.steps.numbering import StepNumbering
from finitewatch.agent.steps.places import Place, place_of
from finitewatch.agent.steps.probes import Pass
from finitewatch.agent.steps.rows import Row
from finitewatch.agent.steps.step_records import StepRecordBuilder
from finitewatch.agent.steps.turns import MAX_PASSES, Turn

_DEPTH = 12


class JaxTurns:
    def __init__(self, first_order: Callable[[], int]) -> None:
        self._first_order = first_order
        self.steps = StepNumbering()
        self.builder = StepRecordBuilder(lambda _healthy: None, lambda found: found)
        self._passes: list[Pass] = []
        self._closed: deque[Turn] = deque()
        self._closed_at, self._updates = time.monotonic(), 0
        self._weight: Callable[[], object] = lambda: None  # one that the open turn began with

    def begin_pass(self, program: Program) -> Pass:
        place, trains = _place(), program.layer is None
        new = Pass(id(program), self._first_order(), callee=program.layer, place=place)
        new.step = self.steps.of_evaluation(place)
        if trains:
            new.has_loss = new.has_backward = new.is_reached = program.has_backward
            self._passes.append(new)
        else:
            self.steps.finder.note_pass_without_gradients(place, in_training_mode=False)
            is_serving = not (self._passes or self.steps.has_turns)
            turn = Turn(
                [new], new.step, self.steps.source, is_evaluation=True, is_serving=is_serving
            )
            self._closed.append(turn)
        return new

    def end_pass(self, program: Program) -> None:
        if program.updates:
            self.steps.finder.note_update(program.name, self._passes[-1].place)
        if program.updates or len(self._passes) >= MAX_PASSES:
            self.close(was_updated=program.updates)

    def pass_before_update(self, weight: Any) -> Pass | None:
        """The open turn's last pass, if the job has replaced this weight since."""
        is_new, self._weight = self._weight() is not weight, weakref.ref(weight)
        return self._passes[-1] if is_new and self._passes else None

    def close(self, *, was_updated: bool, is_last: bool = False) -> None:
        passes, self._passes, now = self._passes, [], time.monotonic()
        if passes:
            step = self.steps.number([each.place for each in passes], passes[-1].place)
            turn = Turn(
                *(passes, step, self.steps.source, was_updated),
                is_last=is_last,
                seconds=now - self._closed_at,
                optimizer_steps=self._updates,
            )
            self._closed.append(turn)
            self._closed_at, self._updates = now, self._updates + was_updated

    def finished_records(self) -> list[Row]:
        rows = []
        while self._closed and not any(each.pending_probes for each in self._closed[0].passes):
            rows += self.builder.records(self._closed.popleft())
        return rows


def _place() -> Place:
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and len(frames) < _DEPTH:
        frames += [frame] if is_of_job(frame.f_code.co_filename) else []
        frame = frame.f_back
    return place_of(frames)

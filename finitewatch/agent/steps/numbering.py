"""Gives each turn its step number: the job's or its trainer's, or else one inferred from its loop.

Several turns share a step if they lie in one iteration of that loop. The number follows the loop's
own variable where it has one, so `for step in range(500, 900)` begins at 500. It keeps rising when
that variable starts again, as a batch index does in each epoch.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from finitewatch.agent.steps.places import Level, Place, outermost_advanced, shared_loops
from finitewatch.agent.steps.source_loops import Loop
from finitewatch.agent.steps.step_loop import StepLoopFinder

_WARM_UP_TURNS = 10  # a loop that begins after so few turns restarts the numbering


class _Numbered(NamedTuple):
    step: int
    place: Place = ()  # where the turn ended
    loop: Loop | None = None
    value: int | None = None  # of the loop's variable


class StepNumbering:
    def __init__(self) -> None:
        self.finder = StepLoopFinder()
        self.source = "inferred"
        self.upcoming = 0  # the likely step of the turn that is open or comes next
        self.has_trainer = self.is_in_trainer_step = False
        self._last = _Numbered(-1)
        self._stated: int | None = None
        self._turns = 0
        # Their index is not the step: they have a counter, or several iterations made one turn.
        self._not_by_index: set[Loop] = set()

    @property
    def has_turns(self) -> bool:
        return self._turns > 0

    def state(self, step: int) -> None:
        self._stated = self.upcoming = step
        self.source = "job"

    def foresee(self, place: Place) -> None:
        self.upcoming = self._next([place], None).step

    def number(self, trained: Sequence[Place], update: Place | None) -> int:
        """`trained` has the place of each of the turn's training passes."""
        for first, other in pairwise(trained):
            for a, b in zip(first, other, strict=False):
                if a.loop is b.loop and a.iteration != b.iteration:
                    self._not_by_index.add(a.loop)
                    break
        self._last, self._turns = self._next(trained, update), self._turns + 1
        if not self.is_in_trainer_step:
            self._stated, self.upcoming = None, self._last.step + 1
        return self._last.step

    def begins_step(self, update: Place, place: Place) -> bool:
        """Whether the step of that update is over."""
        return bool(update) and outermost_advanced(update, place) <= self.finder.depth_in(update)

    def is_between_steps(self, place: Place) -> bool:
        """Whether the job is past its last step's update, and has not begun the next step."""
        last = self._last
        if self.has_trainer:
            return not self.is_in_trainer_step
        if (depth := _depth_of(last.loop, place)) is None:
            return last.loop is not None
        is_in_inner_loop = shared_loops(last.place, place) > depth + 1
        return outermost_advanced(last.place, place) > depth and not is_in_inner_loop

    def of_evaluation(self, place: Place) -> int:
        """The step in which, or else after which, a pass that trains nothing has run."""
        last = self._last
        if self._stated is not None:
            return self._stated
        if (depth := _depth_of(last.loop, place)) is not None and last.value is not None:
            value = self._value(place[depth])
            return last.step + max(0, (value or 0) - last.value)
        return max(0, last.step)

    def _next(self, trained: Sequence[Place], update: Place | None) -> _Numbered:
        last, end = self._last, update or (trained[-1] if trained else ())
        following = last.step + 1 if self._stated is None else self._stated
        if not end:
            return _Numbered(following)
        depth = None if update else _depth_of(last.loop, end)
        depth = self.finder.depth_in(end) if depth is None else depth
        loop = end[depth].loop
        inside = [place for place in trained if _depth_of(loop, place) == depth] or [end]
        value = self._value(inside[0][depth])
        if self._stated is not None:
            step = following
        elif loop is not last.loop:
            step = self._first_step(loop, value, is_outermost=depth == 0)
        elif outermost_advanced(last.place, inside[0]) > depth:
            step = last.step
        elif value is not None and last.value is not None:
            has_risen = value > last.value or (value == last.value and loop in self._not_by_index)
            step = last.step + value - last.value if has_risen else following
        else:
            step = following
        return _Numbered(step, end, loop, value)

    def _first_step(self, loop: Loop, value: int | None, *, is_outermost: bool) -> int:
        last = self._last
        if self.source == "job":
            return last.step + 1
        if loop in self.finder.outer and _depth_of(loop, last.place) is not None:
            return self.finder.outer[loop] if value is None else value
        if value is None or not (loop.name_rank or is_outermost or loop in self._not_by_index):
            return last.step + 1
        return value if self._turns <= _WARM_UP_TURNS else max(value, last.step + 1)

    def _value(self, level: Level) -> int | None:
        if level.loop.counter is not None or level.counter is not None:
            self._not_by_index.add(level.loop)
        return level.counter if level.loop in self._not_by_index else level.iteration


def _depth_of(loop: Loop | None, place: Place) -> int | None:
    return next((depth for depth, level in enumerate(place) if level.loop is loop), None)

"""Chooses the loop whose iterations the job's author would call steps.

That is the innermost loop around the optimizer's update, unless that loop only repeats updates
within one step. Three things show that it does:

- An outer loop's variable is named like a step: `for step in ...: for _ in range(5): update()`.
- The outer loop also has another optimizer's update, as a GAN's has the generator's.
- The outer loop begins by running the model without gradients, as PPO's does for its rollouts.
  An epoch loop differs in that it validates after its updates, or walks over data.
"""

from collections import deque
from collections.abc import Hashable

from finitewatch.agent.steps.places import Place, shared_loops
from finitewatch.agent.steps.source_loops import Loop


class StepLoopFinder:
    def __init__(self) -> None:
        self.outer: dict[Loop, int] = {}  # each with the iteration in which it was recognised
        self._updates: deque[tuple[Hashable, Place]] = deque(maxlen=2)  # of different optimizers
        self._rollout: Place | None = None  # since the last update
        self._begin_with_rollouts: set[Loop] = set()

    def note_pass_without_gradients(self, place: Place, *, in_training_mode: bool) -> None:
        self._rollout = place
        if not self._updates:
            loops = (level.loop for level in place)
            self._begin_with_rollouts.update(e for e in loops if in_training_mode or not e.is_epoch)

    def note_update(self, optimizer: Hashable, place: Place) -> None:
        is_known = any(each == optimizer for each, _ in self._updates)
        rollout, self._rollout = self._rollout, None
        if rollout and 0 < (shared := shared_loops(rollout, place)) < len(place):
            loop = place[shared - 1].loop
            # A sweep may evaluate first too, but it makes a new optimizer for each trial.
            if loop in self._begin_with_rollouts and (loop.name_rank or is_known):
                self.outer.setdefault(loop, int(is_known))
        if self._updates and self._updates[-1][0] == optimizer:
            self._updates.pop()
        elif self._updates and (shared := shared_loops(other := self._updates[-1][1], place)):
            has_own_update = shared in (len(other), len(place))
            if has_own_update or is_known:
                self.outer.setdefault(place[shared - 1].loop, int(is_known))
        self._updates.append((optimizer, place))

    def depth_in(self, place: Place) -> int:
        """`place` is that of an update, and has a loop."""
        loops = [level.loop for level in place]
        named = [len(loops) - 1]
        for depth in reversed(range(len(loops) - 1)):
            loop, inner = loops[depth], loops[depth + 1]
            counts_steps = inner.name_rank > 1 and not loop.name_rank
            if loop in self.outer and (inner.is_range or loop.name_rank) and not counts_steps:
                return depth
            if inner.is_range:
                named.append(depth)
        return max(named, key=lambda depth: loops[depth].name_rank)

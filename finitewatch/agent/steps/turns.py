"""Finds where the turns of a training loop begin and end, from its passes alone.

A turn ends when every optimizer has stepped. Otherwise it ends when the same line of the job calls
a model again after the gradients were used or cleared. Micro-batches that get no backward pass are
a skipped turn once there are as many as a turn has. For example, with 4 micro-batches per turn, one
skipped micro-batch stays in its turn, and 4 in a row are a turn of their own.
"""

from collections import deque
from dataclasses import dataclass

from finitewatch.agent.steps.probes import Pass

MAX_PASSES = 4096
_KEPT_PASSES = 8  # the last passes may be a frozen teacher's, which belong to the next turn


@dataclass(frozen=True, slots=True)
class Turn:
    passes: list[Pass]
    step: int
    step_source: str
    was_updated: bool = False  # by an optimizer, with no scaler that might have skipped it
    is_evaluation: bool = False  # passes between turns, which train nothing
    is_serving: bool = False  # an evaluation in a process that does not train
    is_last: bool = False
    seconds: float = 0.0
    profiled_seconds: float = 0.0
    doubt: str | None = None  # why any origin in this turn is uncertain
    optimizer_steps: int = 0  # of this process, before this turn
    learning_rate: float = 0.0


class TurnSplitter:
    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self._sites: set[int | None] = set()
        self._training_site: int | None = None  # the site of a micro-batch's first trained pass
        self._micro_batch_counts: deque[int] = deque([1], maxlen=8)
        self.has_backward = False

    def add(self, new: Pass) -> Pass:
        if len(self.passes) < MAX_PASSES:
            self.passes.append(new)
            self._sites.add(new.site)
        return self.passes[-1]

    def recurs(self, site: int) -> bool:
        return site in self._sites

    @property
    def is_training(self) -> bool:
        return self.has_backward or any(each.graph for each in self.passes)

    def begins_training(self, site: int) -> bool:
        return site == self._training_site

    def note_backward(self) -> None:
        self.passes[-1].has_backward = self.has_backward = True

    def before_new_micro_batch(self) -> int:
        """How many passes precede a micro-batch that began after the last backward pass, or 0."""
        after = max((i + 1 for i, each in enumerate(self.passes) if each.has_backward), default=0)
        earlier = {each.site for each in self.passes[:after]} - {None}
        return after if any(each.site in earlier for each in self.passes[after:]) else 0

    def skipped_turn(self, *, is_final: bool = False) -> int:
        """The number of leading passes that make up a turn without a backward pass, or 0."""
        is_settled = is_final or self.has_backward or len(self.passes) >= MAX_PASSES
        first = next((each for each in self.passes if each.graph), None)
        if first is None or first.is_reached or not (is_settled or first.is_abandoned):
            return 0
        reached = next((each for each in self.passes if each.is_reached and each.graph), None)
        with_loss = any(each.has_loss for each in self.passes)
        trained = (each for each in self.passes if each.graph and each.in_training_mode)
        site = self._training_site
        if reached is not None:
            site = reached.site
        elif site is None and with_loss:
            site = next((each.site for each in trained), None)
        starts = [i for i, each in enumerate(self.passes) if each.graph and each.site == site]
        micro_batches = max(self._micro_batch_counts)
        if site is None or len(starts) <= micro_batches:
            return 0
        skipped = self.passes[: starts[micro_batches]]
        if any(each.is_reached or each.has_backward for each in skipped):
            return 0
        return len(skipped) if is_settled or all(each.is_abandoned for each in skipped) else 0

    def evaluation_passes(self) -> int:
        """The number of leading passes that belong to no turn."""
        site, older = self._training_site, self.passes[:-_KEPT_PASSES]
        for index, each in enumerate(older):
            is_micro_batch = each.site == site or (site is None and each.has_loss)
            if each.has_backward or (each.graph and (is_micro_batch or not each.is_abandoned)):
                return index
        return len(older)

    def take(self, count: int) -> list[Pass]:
        taken, self.passes = self.passes[:count], self.passes[count:]
        self._sites = {each.site for each in self.passes}
        self.has_backward = any(each.has_backward for each in self.passes)
        if reached := [each.site for each in taken if each.is_reached and each.graph]:
            self._training_site = reached[0]
            self._micro_batch_counts.append(reached.count(reached[0]))
        elif sites := [each.site for each in taken if each.has_backward]:  # no module was seen
            self._training_site = sites[0]
        return taken

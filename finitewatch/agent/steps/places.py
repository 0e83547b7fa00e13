"""Where the job is in its loops, read from its stack."""

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from finitewatch.agent.steps.frame_variables import variables_of
from finitewatch.agent.steps.source_loops import Loop, counter_around, loops_around

MAX_STEP = 2**47


class Level(NamedTuple):
    loop: Loop
    lines: tuple[int, ...]  # the current line of the loop's frame, and of each frame inside it
    iteration: int | None  # the value of the loop's index
    counter: int | None  # the value of a variable that is named like a step


Place = tuple[Level, ...]  # outermost loop first


def place_of(frames: Sequence[FrameType]) -> Place:
    """`frames` are the job's, innermost first."""
    lines = tuple(frame.f_lineno or 0 for frame in reversed(frames))
    levels: list[Level] = []
    for depth, frame in enumerate(reversed(frames)):
        file, line = frame.f_code.co_filename, lines[depth]
        loops = loops_around(file, line)
        variables: Mapping[str, Any] = {}
        if any(loop.index or loop.counter for loop in loops):
            variables = variables_of(frame)
        for loop in loops:
            computed = loop.computed[0] if loop.computed and line > loop.computed[1] else None
            names = loop.index, loop.counter or computed
            levels.append(
                Level(loop, lines[depth:], *(_number(n, variables, frame) for n in names))
            )
        last = levels[-1] if levels and not loops else None
        is_unnamed = last is not None and not last.loop.name_rank and last.counter is None
        if is_unnamed and (name := counter_around(file, line)):  # as in a `train_step` method
            levels[-1] = levels[-1]._replace(counter=_number(name, variables_of(frame), frame))
    return tuple(levels)


def shared_loops(a: Place, b: Place) -> int:
    pairs = zip(a, b, strict=False)
    return next((i for i, (x, y) in enumerate(pairs) if x.loop is not y.loop), min(len(a), len(b)))


def outermost_advanced(before: Place, now: Place) -> int:
    """The depth of the outermost loop that has begun an iteration, or `len(now)` if none has."""
    shared = shared_loops(before, now)
    for depth in range(shared):
        if before[depth].iteration != now[depth].iteration:
            return depth
    went_back = shared and now[shared - 1].lines <= before[shared - 1].lines
    return shared - 1 if went_back else shared


def _number(name: str | None, variables: Mapping[str, Any], frame: FrameType) -> int | None:
    if name is None:
        return None
    first, *keys = name.split(".")
    value = variables.get(first, frame.f_globals.get(first))
    for key in keys:
        holder = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        value = dict.get(holder, key) if isinstance(holder, dict) else None
    return value if type(value) is int and 0 <= value <= MAX_STEP else None

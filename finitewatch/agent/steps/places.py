"""Where the job is in its loops, read from its stack."""

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from finitewatch.agent.steps.frame_variables import variables_of
from finitewatch.agent.steps.source_loops import Loop, loops_around

MAX_STEP = 2**47


class Level(NamedTuple):
    loop: Loop
    lines: tuple[int, ...]  # the current line of the loop's frame, and of each frame inside it
    iteration: int | None  # the value of the loop's index
    counter: int | None


Place = tuple[Level, ...]  # outermost loop first


def place_of(frames: Sequence[FrameType]) -> Place:
    """`frames` are the job's, innermost first."""
    lines = tuple(frame.f_lineno or 0 for frame in reversed(frames))
    levels = []
    for depth, frame in enumerate(reversed(frames)):
        loops = loops_around(frame.f_code.co_filename, lines[depth])
        variables: Mapping[str, Any] = {}
        if any(loop.index or loop.counter for loop in loops):
            variables = variables_of(frame)
        for loop in loops:
            values = (_number(name, variables, frame) for name in (loop.index, loop.counter))
            levels.append(Level(loop, lines[depth:], *values))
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
    first, _, attribute = name.partition(".")
    value = variables.get(first, frame.f_globals.get(first))
    if attribute:
        value = getattr(value, "__dict__", {}).get(attribute)
    return value if type(value) is int and 0 <= value <= MAX_STEP else None

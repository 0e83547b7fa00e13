"""Reads a column's heading, such as `Total Time (ms)` or `DramBytes`, as a quantity and a unit."""

import re
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from finitewatch.files.readers.text.units import bytes_in, multiple_of, nanoseconds_in
from finitewatch.protocol.kernel_records import BYTES, DURATION, FLOPS, LAUNCHES

# Columns that name the kernel, the likeliest first.
KERNEL_HEADINGS = (
    *("kernel", "kernel name", "kernel_name", "kernelname", "kernel-name", "function name"),
    *("function", "operator", "operation", "op name", "op_name", "op", "name"),
)


class Statistic(Enum):
    NONE = auto()
    MEAN = auto()
    TOTAL = auto()
    DEVIATION = auto()


class Heading(NamedTuple):
    quantity: str
    statistic: Statistic
    scale: int | None  # to the base unit. None if the unit is missing or unknown


_STATISTICS = (
    dict.fromkeys(("avg", "average", "mean"), Statistic.MEAN)
    | dict.fromkeys(("total", "sum"), Statistic.TOTAL)
    | dict.fromkeys(("std", "stddev", "stdev"), Statistic.DEVIATION)
)
_FILLERS = {"in", "of", "gpu", "kernel", "device", "cuda", "dev", "num", "number"}
_LAUNCHES = {"calls", "count", "instances", "launches", "invocations", "iterations", "iters"}
_TIME = {"duration", "dur", "time", "elapsed", "runtime", "latency", "execution", "exec", "run"}
_TRAFFIC = {"bytes", "traffic", "moved", "transferred", "accessed"}
_LEVELS = {level: level for level in BYTES} | {"hbm": "dram"}
_WORD_START = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z0-9]{2})(?=[A-Z][a-z]{2})")
_GLUED = re.compile(r"^(total|average|avg|)(duration|time|)([num]s)$")  # in one letter case
_BRACKETED = re.compile(r"[(\[]([^()\[\]]*)[)\]]\s*$")


def heading_of(cell: str) -> Heading | None:
    if re.search(r"[%/]", cell):
        return None  # a share or a rate
    words = re.findall(r"[^\W_]+", _GLUED.sub(r"\1 \2 \3", _WORD_START.sub(" ", cell).lower()))
    words = [word for word in words if word not in _FILLERS]
    statistics = {_STATISTICS[word] for word in words if word in _STATISTICS}
    rest = {word for word in words if word not in _STATISTICS}
    if len(statistics) > 1 or not rest:
        return None
    statistic = next(iter(statistics), Statistic.NONE)
    if rest & _LAUNCHES and rest <= {*_LAUNCHES, "call", "launch"}:
        return Heading(LAUNCHES, Statistic.NONE, 1)
    bracketed = found[1].strip().lower() if (found := _BRACKETED.search(cell)) else None
    for quantity, names, size_of, default in _candidates(rest, has_statistic=bool(statistics)):
        units = rest - names
        if not units:
            return Heading(quantity, statistic, default)
        if len(units) == 1 and ((scale := size_of(unit := units.pop())) or unit == bracketed):
            return Heading(quantity, statistic, scale)
    return None


def _candidates(
    words: set[str], *, has_statistic: bool
) -> list[tuple[str, set[str], Callable[[str], int | None], int | None]]:
    """Each quantity that the words may name, with its own words, its units and its default unit."""
    found: list[tuple[str, set[str], Callable[[str], int | None], int | None]] = []
    if words & _TIME or (has_statistic and all(map(nanoseconds_in, words))):
        found.append((DURATION, _TIME, nanoseconds_in, None))
    levels = {_LEVELS[word] for word in words if word in _LEVELS}
    if len(levels) == 1 or (not levels and words & _TRAFFIC):
        names = {*_TRAFFIC, *_LEVELS, "memory", "mem"}
        found.append(
            (
                BYTES[next(iter(levels), "dram")],
                names,
                bytes_in,
                bytes_in("b") if "bytes" in words else None,
            )
        )
    # GFLOPS is as often a rate as a count, so only GFLOP is read.
    if any(word == "flops" or multiple_of("flop", word) for word in words):
        found.append((FLOPS, {"flops", "count"}, partial(multiple_of, "flop"), 1))
    return found

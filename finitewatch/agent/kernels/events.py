"""A profiler's events, live or from a trace."""

import ast
import math
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple


class Operator(NamedTuple):
    name: str
    id: int | None
    thread: object
    start_ns: int
    duration_ns: int
    shapes: Sequence[Any] = ()  # for each argument its sizes, or a list of them
    dtypes: Sequence[str] = ()
    values: Sequence[Any] = ()  # of the arguments that are not tensors


class Kernel(NamedTuple):
    name: str
    duration_ns: int
    operator_id: int | None  # None or 0 in the replay of a graph


# Traces from 2021 spell the categories differently. Older ones have only these two process names.
_CATEGORIES = dict.fromkeys(("kernel", "cuda functions"), Kernel) | dict.fromkeys(
    ("cpu_op", "operator", "cpu functions"), Operator
)


def from_event(event: Mapping[str, Any]) -> Operator | Kernel | None:
    """Converts one of the `traceEvents` of a Chrome trace that PyTorch has exported."""
    category = _CATEGORIES.get(str(event.get("cat", event.get("pid"))).lower())
    if category is None or event.get("ph", "X") != "X":
        return None
    args = event.get("args") or {}
    link = args.get("External id", args.get("external id"))
    name, link = sys.intern(event["name"]), link if isinstance(link, int) else None
    if category is Kernel:
        return Kernel(name, _nanoseconds(event["dur"]), link)
    when = str(event.get("tid")), round(_nanoseconds(event["ts"])), _nanoseconds(event["dur"])
    values = [_literal(text) for text in args.get("Concrete Inputs", ())]
    shapes = args.get("Input Dims", args.get("Input dims", ()))
    return Operator(name, link, *when, shapes, args.get("Input type", ()), values)


def _nanoseconds(microseconds: Any) -> Any:
    """A NaN or an infinity is kept, so that the filter reports it as invalid."""
    if isinstance(microseconds, int):
        return microseconds * 1000
    value = float(microseconds) * 1000
    return round(value) if math.isfinite(value) else value


@lru_cache(maxsize=4096)
def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text) if 0 < len(text) < 256 else None
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return None

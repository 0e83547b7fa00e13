"""A profiler's events, live or from a trace."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Operator(NamedTuple):
    name: str
    id: int | None
    thread: object
    start_ns: int
    duration_ns: int
    shapes: Sequence[Any] = ()  # for each argument its sizes, or a list of them
    dtypes: Sequence[str] = ()
    values: Sequence[Any] = ()  # of the arguments that are no tensors


class Kernel(NamedTuple):
    name: str
    duration_ns: int
    operator_id: int | None  # None or 0 in the replay of a graph


def from_trace(events: Iterable[Mapping[str, Any]]) -> tuple[list[Operator], list[Kernel]]:
    """From the `traceEvents` of a Chrome trace that PyTorch has exported."""
    operators, kernels = [], []
    for event in events:
        category, args = str(event.get("cat")).lower(), event.get("args") or {}
        link = args.get("External id", args.get("external id"))
        if category == "kernel":
            kernels.append(Kernel(event["name"], round(event["dur"] * 1000), link))
        elif category in ("cpu_op", "operator"):
            when = event.get("tid"), round(event["ts"] * 1000), round(event["dur"] * 1000)
            values = [_literal(text) for text in args.get("Concrete Inputs", ())]
            inputs = args.get("Input Dims", ()), args.get("Input type", ()), values
            operators.append(Operator(event["name"], link, *when, *inputs))
    return operators, kernels


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text) if 0 < len(text) < 256 else None
    except (ValueError, SyntaxError):
        return None

"""One record for each call of an operator whose cost is known, and records of time for the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from finitewatch.operators.costs import Cost, cost_of
from finitewatch.operators.events import Kernel, Operator

Record = dict[str, Any]

_OUR_KERNELS = "finitewatch_census"
_SLIGHT_NS = 20_000
_SLIGHT = "(views and other brief operators)"


def kernel_records(
    operators: Sequence[Operator], kernels: Sequence[Kernel], *, on_device: bool
) -> list[list[Record]]:
    """Those with estimates, then those without: a column that a record lacks is not absent."""
    parents = _parents(operators)
    costs = [cost_of(operator) for operator in operators]
    records = list(
        _on_device(operators, kernels, parents, costs)
        if on_device
        else _on_host(operators, parents, costs)
    )
    groups = [[each for each in records if ("flops" in each) == has] for has in (True, False)]
    return [group for group in groups if group]


def _parents(operators: Sequence[Operator]) -> list[int | None]:
    parents: list[int | None] = [None] * len(operators)
    open_on: dict[object, list[int]] = defaultdict(list)
    for index in sorted(
        range(len(operators)), key=lambda i: (operators[i].start_ns, -operators[i].duration_ns)
    ):
        operator = operators[index]
        stack, middle = open_on[operator.thread], operator.start_ns + operator.duration_ns // 2
        while stack and operators[stack[-1]].start_ns + operators[stack[-1]].duration_ns <= middle:
            stack.pop()
        parents[index] = stack[-1] if stack else None
        stack.append(index)
    return parents


def _outward(index: int | None, parents: Sequence[int | None]) -> Iterator[int]:
    while index is not None:
        yield index
        index = parents[index]


def _on_device(
    operators: Sequence[Operator],
    kernels: Sequence[Kernel],
    parents: Sequence[int | None],
    costs: Sequence[Cost | None],
) -> Iterator[Record]:
    """A library may split an operator into kernels, whose shares of the FLOPs nobody knows."""
    by_id = {operator.id: index for index, operator in enumerate(operators) if operator.id}
    owned: dict[int, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        if kernel.name.startswith(_OUR_KERNELS):
            continue
        launcher = by_id.get(kernel.operator_id or 0)
        owner = next((index for index in _outward(launcher, parents) if costs[index]), None)
        if owner is None or (owner != launcher and _is_copy(operators[launcher or 0])):
            yield _timed(kernel.name, kernel.duration_ns, "device")
        else:
            owned[owner].append(kernel)
    for index, its in owned.items():
        cost = costs[index]
        assert cost is not None
        record = _estimated(operators[index], cost, sum(k.duration_ns for k in its), "device")
        yield record | {"precision": _device_precision(cost, its), "device_kernels": len(its)}


def _on_host(
    operators: Sequence[Operator], parents: Sequence[int | None], costs: Sequence[Cost | None]
) -> Iterator[Record]:
    own_ns = [operator.duration_ns for operator in operators]
    for operator, parent in zip(operators, parents, strict=True):
        if parent is not None:
            own_ns[parent] -= operator.duration_ns
    slight_ns = 0
    for index, (operator, cost) in enumerate(zip(operators, costs, strict=True)):
        if any(costs[outer] for outer in _outward(parents[index], parents)):
            continue
        if cost is not None:
            yield _estimated(operator, cost, operator.duration_ns, "host")
        elif own_ns[index] >= _SLIGHT_NS:
            yield _timed(operator.name, own_ns[index], "host")
        else:
            slight_ns += max(0, own_ns[index])
    if slight_ns:
        yield _timed(_SLIGHT, slight_ns, "host")


def _is_copy(operator: Operator) -> bool:
    return operator.name in ("aten::copy_", "aten::fill_")


def _timed(name: str, duration_ns: int, time_source: str) -> Record:
    return {"kernel": name, "duration_ns": duration_ns, "time_source": time_source}


def _estimated(operator: Operator, cost: Cost, duration_ns: int, time_source: str) -> Record:
    shapes = ", ".join("x".join(map(str, shape)) for shape in cost.shapes)
    name = " ".join(filter(None, (operator.name, shapes and f"[{shapes}]", cost.precision)))
    return _timed(name, duration_ns, time_source) | {
        "flops": cost.flops,
        "dram_bytes": cost.bytes,
        "precision": cost.precision,
        "flops_source": "estimated",
        "bytes_source": "estimated",
    }


def _device_precision(cost: Cost, kernels: Sequence[Kernel]) -> str:
    """The unit that does the work, which chooses the roof."""
    if not cost.shapes:
        return "fp64" if cost.precision == "fp64" else "fp32"  # half precision is widened first
    if cost.precision != "fp32":
        return f"matrix_{cost.precision}"
    is_tf32 = any(mark in kernel.name for kernel in kernels for mark in ("tf32", "tensorop"))
    return "matrix_tf32" if is_tf32 else "fp32"

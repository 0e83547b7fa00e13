"""A profiler's events in columns, and which operator's cost each kernel belongs to.

A trace can have millions of events, so each takes a few numbers and no object.
"""

import math
from array import array
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from finitewatch.agent.kernels.costs import Cost, cost_of
from finitewatch.agent.kernels.events import Kernel, Operator

NO_OWNER = -1
_COPIES = ("aten::copy_", "aten::fill_")
_Indices = npt.NDArray[np.int64]
_Key = TypeVar("_Key", bound=Hashable)


class Call(NamedTuple):
    name: str
    cost: Cost | None
    duration_ns: float
    own_ns: float  # without the calls inside it


class Launch(NamedTuple):
    name: str
    duration_ns: float
    owner: int  # the number of the enclosing operator that has a cost
    # These four are of the owner.
    operator: str
    cost: Cost | None
    total_ns: float  # of all its kernels
    uses_tf32: bool


class Timeline:
    def __init__(self, events: Iterable[Operator | Kernel] = ()) -> None:
        self._kinds: dict[tuple[str, Cost | None], int] = {}
        self._threads: dict[object, int] = {}
        self._names: dict[str, int] = {}
        self._kind, self._thread, self._name = array("i"), array("i"), array("i")
        self._id, self._start, self._launcher = array("q"), array("q"), array("q")
        self._duration, self._kernel_duration = array("d"), array("d")
        for event in events:
            self.add(event)

    @property
    def has_kernels(self) -> bool:
        return bool(self._name)

    def add(self, event: Operator | Kernel) -> None:
        if isinstance(event, Kernel):
            self._name.append(_number(self._names, event.name))
            self._kernel_duration.append(event.duration_ns)
            self._launcher.append(event.operator_id or 0)
            return
        cost = cost_of(event)
        cost = cost and cost._replace(shapes=tuple(map(tuple, cost.shapes)))
        self._kind.append(_number(self._kinds, (event.name, cost)))
        self._thread.append(_number(self._threads, event.thread))
        self._id.append(event.id or 0)
        self._start.append(event.start_ns)
        self._duration.append(event.duration_ns)

    def calls(self) -> Iterator[Call]:
        """The operators that are not inside one with a cost."""
        (parents, owners), kinds = self._nesting(), list(self._kinds)
        durations, is_inner = np.asarray(self._duration), parents >= 0
        own = durations - np.bincount(parents[is_inner], durations[is_inner], len(parents))
        for index in np.flatnonzero(~is_inner | (owners[parents] == NO_OWNER)).data:
            yield Call(*kinds[self._kind[index]], _whole(durations[index]), _whole(own[index]))

    def launches(self) -> Iterator[Launch]:
        owners, kinds, names = self._kernel_owners(), list(self._kinds), list(self._names)
        is_tf32 = np.array([("tf32" in name or "tensorop" in name) for name in names], bool)
        totals = np.bincount(owners + 1, np.asarray(self._kernel_duration)).data
        tf32 = (np.bincount(owners + 1, is_tf32[np.asarray(self._name)]) > 0).data
        for name, duration, owner in zip(
            self._name, self._kernel_duration, owners.data, strict=True
        ):
            kind = ("", None) if owner == NO_OWNER else kinds[self._kind[owner]]
            of_owner = *kind, _whole(totals[owner + 1]), bool(tf32[owner + 1])
            yield Launch(names[name], _whole(duration), owner, *of_owner)

    def _nesting(self) -> tuple[_Indices, _Indices]:
        """Each operator's parent, and the innermost of it and its ancestors that has a cost."""
        start, duration, thread = self._start, self._duration, self._thread
        has_cost = [cost is not None for _, cost in self._kinds]
        parents, owners = array("q", [-1]) * len(start), array("q", [NO_OWNER]) * len(start)
        open_on: list[list[int]] = [[] for _ in self._threads]
        for index in np.lexsort((-np.asarray(duration), np.asarray(start))).data:
            stack, half = open_on[thread[index]], duration[index] // 2
            # Subtract the timestamps first: they pass 2**53.
            while stack and duration[stack[-1]] <= start[index] - start[stack[-1]] + half:
                stack.pop()
            if stack:
                parents[index], owners[index] = stack[-1], owners[stack[-1]]
            if has_cost[self._kind[index]]:
                owners[index] = index
            stack.append(index)
        return np.asarray(parents), np.asarray(owners)

    def _kernel_owners(self) -> _Indices:
        wanted = np.asarray(self._launcher)
        if not self._id:
            return np.full(len(wanted), NO_OWNER)
        ids, firsts, uses = np.unique(np.asarray(self._id), return_index=True, return_counts=True)
        places = np.searchsorted(ids, wanted).clip(max=len(ids) - 1)
        # Merged traces repeat ids.
        is_known = (wanted != 0) & (ids[places] == wanted) & (uses[places] == 1)
        launchers = firsts[places]
        del ids, firsts, uses, places
        owners = self._nesting()[1][launchers]
        is_copy = np.array([name in _COPIES for name, _ in self._kinds])
        is_helper_copy = (owners != launchers) & is_copy[np.asarray(self._kind)[launchers]]
        return np.where(is_known & ~is_helper_copy, owners, NO_OWNER)


def _number(numbers: dict[_Key, int], key: _Key) -> int:
    return numbers.setdefault(key, len(numbers))


def _whole(nanoseconds: float) -> float:
    return int(nanoseconds) if math.isfinite(nanoseconds) else float(nanoseconds)

"""`torch.cuda.CUDAGraph` for CPU tensors, with censuses that become part of it as on a GPU.

A capture records each operator and then undoes what it wrote. A replay runs the operators on the
same memory, and none of the job's Python code.
"""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finitewatch.agent.census import copies
from finitewatch.agent.census.counts import Counts, Reading
from finitewatch.agent.pytorch import prober
from tests.rig.late_readings import LateReadings

_capturing = []


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self._overwritten = [], []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def capture_begin(self):
        _capturing.append(self)

    def capture_end(self):
        _capturing.clear()
        for tensor, before in reversed(self._overwritten):
            tensor.data.copy_(before)

    def replay(self):
        with torch.no_grad():
            for launch in self.launches:
                launch()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable:
            self._overwritten += [(each, each.clone()) for each in _tensors(args[0])]
        result = func(*args, **(kwargs or {}))

        def launch():
            again = func(*args, **(kwargs or {}))
            for target, value in zip(_tensors(result), _tensors(again), strict=True):
                target.data.copy_(value)

        if not func.is_view and func.namespace == "aten":
            self.launches.append(launch)
        return result


def _tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


@contextlib.contextmanager
def capture(graph):
    graph.capture_begin()
    with graph:
        yield
    graph.capture_end()


class GraphReadings(LateReadings):
    def begin_graph(self):
        self.graph = SimpleNamespace(counts={})

    def end_graph(self):
        graph, self.graph = self.graph, None
        return graph

    def after_replay(self, graph):
        return {each: self._late(Reading(each.dtype, now)) for each, now in graph.counts.items()}

    def take_many(self, tensors, only_if=None):
        if self.graph is None:
            return super().take_many(tensors, only_if)
        return [self._census(tensor, only_if and list(only_if)) for tensor in tensors]

    def take(self, tensor):
        return super().take(tensor) if self.graph is None else self._census(tensor, None)

    def record(self, dtype, count):
        """`count` gets the replay's counts so far, by the readings that were recorded."""
        reading, counts = Reading(dtype), self.graph.counts
        _capturing[0].launches.append(lambda: counts.update({reading: count(counts)}))
        return reading

    def _census(self, tensor, only_if):
        def count(counts):
            is_wanted = only_if is None or any(counts[each].invalid for each in only_if)
            return self._take_on_cpu([tensor])[0].true.counts if is_wanted else Counts()

        return self.record(str(tensor.dtype).removeprefix("torch."), count)


def _copy_if(self, triggers, tensors, *, counts_neginf=True, outside=copies.Copier.copy_if):
    if self._readings.graph is None:
        return outside(self, triggers, tensors, counts_neginf=counts_neginf)
    clones, triggers = [], list(triggers)

    def copy(counts):
        if self._is_taken or not any(any(counts[w][: 2 + counts_neginf]) for w in triggers):
            return Counts()
        self._is_taken, clones[:] = True, [each.detach().clone() for each in tensors]
        return Counts(nan=1)

    flag = self._readings.record("", copy)
    return copies.Copy(flag, clones.copy, lambda: setattr(self, "_is_taken", False))


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
    torch.cuda.stream = contextlib.nullcontext
    prober.Readings, copies.Copier.copy_if = GraphReadings, _copy_if

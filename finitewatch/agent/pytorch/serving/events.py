"""The watcher's events for the calls of a served model, on any thread.

A model's first call is watched as closely as a training pass, to learn which invalid values are
harmless and how large its tensors are. So are calls too large for a log, and compiled ones.
"""

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.kernels.profiler_scheduler import ProfilerScheduler
from finitewatch.agent.pytorch.names import ModuleNames
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.position import JobPosition
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import readable
from finitewatch.agent.pytorch.serving.batch_rows import bad_rows
from finitewatch.agent.pytorch.serving.inspect_log import LogInspector
from finitewatch.agent.pytorch.serving.log import MAX_BYTES, CallLog, KnownModules
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import Layer, Pass

_MAX_OUTPUTS = 8  # the later ones are a cache, or every layer's hidden state
_MAX_WAITING = 4  # logs whose outputs a GPU has not counted yet
_MAX_HEALTHY = 32  # calls that are reported together, which is cheaper than one at a time
_BYTES_PER_ELEMENT = 4


class _Waiting(NamedTuple):
    log: CallLog
    call: Pass
    outputs: dict[str, torch.Tensor]
    readings: list[Reading]


class ServingEvents:
    def __init__(
        self, job: JobPosition, prober: Prober, names: ModuleNames, profiler: ProfilerScheduler
    ) -> None:
        self._job, self._prober, self._names, self._profiler = job, prober, names, profiler
        self._known = KnownModules()
        self._largest_inputs: dict[Layer, float] = {}  # in elements, for which a log has room
        self._measured: dict[Layer, tuple[int, int]] = {}  # the largest log's input size and calls
        self._waiting: deque[_Waiting] = deque()
        self._healthy: list[Pass] = []
        self._input_size = 0  # of the call that is watched closely

    @property
    def has_unreported(self) -> bool:
        return bool(self._waiting or self._healthy)

    def add_module(self, module: Any, layer: Layer) -> None:
        self._known.forget(module)
        if layer.is_safe_builtin and hasattr(module, "inplace"):  # it cannot make a NaN
            self._known.is_overwritten[id(module)] = False
        elif layer.is_safe_builtin and not module._modules:
            self._known.pure_types.add(type(module))

    def enter(
        self, layer: Layer, args: Any, kwargs: dict[str, Any], *, prefers_log: bool
    ) -> CallLog | None:
        """Returns None if the call should be watched closely."""
        named = (*enumerate(args), *kwargs.items())
        inputs = [
            (f"input (argument {key!r}{path} of {layer.name or layer.type})", tensor)
            for key, value in named
            for path, tensor in tensors_in(value, in_objects=True)
        ]
        size = max(1, inputs[0][1].numel() if inputs else 0)
        fits = prefers_log and size <= self._largest_inputs.get(layer, 0)
        if self._job.is_outermost and not fits:
            self._input_size = size
            return None
        largest, calls = self._measured.get(layer, (0, 0))
        log = CallLog(self._known, inputs, calls if size <= largest else 0)
        devices = self._prober.readings.devices
        self._profiler.at_pass(is_training=False, probes=self._prober.order, devices=devices)
        return log

    def leave(self, log: CallLog, output: Any) -> None:
        self._profiler.after_forward()
        log.learn_overwrites()
        layer = self._names.of(log.calls[0][0], None)
        call = Pass(None, 0, callee=layer, is_fully_read=False, has_raised=len(log.calls[0]) == 3)
        given = {id(tensor) for _, tensor, _ in log.inputs}
        outputs = dict(islice(_outputs(output, given), _MAX_OUTPUTS))
        readings = self._prober.readings.take_many(list(outputs.values()))
        if log.inputs and not (log.measured_calls and log.is_complete):
            self._note_size(layer, size := log.inputs[0][1].numel(), log.bytes)
            self._measured[layer] = (size, len(log.calls)) if log.is_complete else (0, 0)
        if self._waiting or call.has_raised or not _are_harmless(readings):
            self._waiting.append(_Waiting(log, call, outputs, readings))
        else:
            self._healthy.append(call)
        if self._waiting or len(self._healthy) >= _MAX_HEALTHY:
            self.report()

    def note_closely_watched(self, call: Pass, output: Any) -> None:
        """For any call outside training, whose output's counts may arrive later."""
        if call.callee is not None and self._input_size:
            self._note_size(call.callee, self._input_size, call.elements * _BYTES_PER_ELEMENT)
            self._input_size = 0
        is_pending = bool(call.pending_probes) and self._job.loop.is_in_call
        if is_pending or any(not probe.counts.has_no_nan_or_posinf for probe in call.outputs):
            tensors = [each.detach() for _, each in islice(_outputs(output, set()), _MAX_OUTPUTS)]
            call.bad_rows = lambda: bad_rows(tensors)

    def report(self, *, waits: bool = False) -> None:
        readings, healthy, self._healthy = self._prober.readings, self._healthy, []
        if healthy:
            self._job.loop.add_served(healthy)
        while self._waiting:
            readings.seal()
            readings.poll()
            is_read = all(each.counts is not None for each in self._waiting[0].readings)
            if not (is_read or waits or len(self._waiting) > _MAX_WAITING):
                break
            self._finish(*self._waiting.popleft())
        self._job.loop.report()

    def _finish(
        self, log: CallLog, call: Pass, outputs: dict[str, torch.Tensor], readings: list[Reading]
    ) -> None:
        call.first_order, tensors = self._prober.order, list(outputs.values())
        if call.has_raised or not _are_harmless(readings):
            call.bad_rows = lambda: bad_rows(tensors)
            call.doubt = log.doubt or (None if log.is_complete else blind_spots.NOT_KEPT)
            LogInspector(self._prober, self._names, self._known.pure_types).add_probes(log, call)
        self._job.loop.add_served([call])

    def _note_size(self, layer: Layer, elements: int, size: int) -> None:
        """Attention's tensors grow with the square of the input, so that is assumed of all."""
        largest = max(1, elements) * math.sqrt(MAX_BYTES / max(1, size))
        known = self._largest_inputs.get(layer, 0)
        self._largest_inputs[layer] = (
            max(known, largest) if size <= MAX_BYTES else min(known, largest)
        )


def _are_harmless(readings: list[Reading]) -> bool:
    return all(each.counts and each.counts.has_no_nan_or_posinf for each in readings)


def _outputs(output: Any, given: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    for path, tensor in tensors_in(output):
        if id(tensor) not in given and (values := readable(tensor)) is not None:
            yield f"output{path}", values

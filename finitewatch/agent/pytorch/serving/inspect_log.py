"""Reads the tensors of a bad call's log, in the order in which they were made."""

from typing import Any

import torch
from torch import Tensor

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.census.of_torch import count_tensor
from finitewatch.agent.census.torch_layouts import dtype_name
from finitewatch.agent.pytorch.names import ModuleNames
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import readable
from finitewatch.agent.pytorch.serving.log import CallLog, Entry, Stamp
from finitewatch.agent.pytorch.tracer import storage_of
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import Call, Layer, Pass, Probe, ProbeKind


class LogInspector:
    """Makes the probes that watching the call closely would have made."""

    def __init__(self, prober: Prober, names: ModuleNames, pure_types: set[type]) -> None:
        self._prober, self._names, self._pure_types = prober, names, pure_types
        self._probes: dict[int, Probe] = {}  # by the tensor's id
        self._found: list[Probe] = []
        self._input_storages: set[int] = set()
        self._doubt: str | None = None  # of every later probe

    def add_probes(self, log: CallLog, into: Pass) -> None:
        floats = sum(tensor.is_floating_point() for _, tensor, _ in log.inputs)
        for label, tensor, stamp in log.inputs:
            if (values := readable(tensor)) is None:
                continue
            self._input_storages.add(storage_of(values))
            earlier = _as_it_was(values, stamp)
            probe = self._probe(
                tensor, values if earlier is None else earlier, "input", None, label
            )
            probe.may_be_later = earlier is None or (stamp is None and floats > 1)
            if earlier is not None and probe.may_be_later:
                probe.doubt = blind_spots.OVERWRITTEN
        stack: list[tuple[Entry, Call]] = []
        for index, entry in enumerate(log.calls):
            while stack and stack[-1][0][3:] and stack[-1][0][5] <= index:
                self._leave(*stack.pop())
            stack.append((entry, self._enter(entry, [call for _, call in stack], log)))
        outermost = stack[0][1]
        while stack:
            self._leave(*stack.pop())
        into.outputs = outermost.outputs
        for probe in self._found:
            self._prober.add(probe, into)

    def _enter(self, entry: Entry, callers: list[Call], log: CallLog) -> Call:
        module, args, kwargs = entry[:3]
        caller = callers[-1] if callers else None
        layer = self._names.of(module, caller.layer if caller else None)
        scope = layer if not layer.is_safe_builtin else caller.scope if caller else None
        call = Call(layer, len(callers), scope, "forward", self._prober.order + 1)
        given = [
            (f"argument {key!r}{path} of {layer.name or layer.type}", tensor, values)
            for key, value in [*enumerate(args), *kwargs.items()]
            for path, tensor in tensors_in(value)
            if (values := readable(tensor)) is not None
            and not isinstance(tensor, torch.nn.Parameter)
        ]
        first, stamp = log.arguments.get(id(entry), (None, None))
        for label, tensor, values in given:
            probe = self._probes.get(id(tensor))
            is_known_bad = probe is not None and probe.counts.invalid
            is_input = storage_of(values) in self._input_storages
            earlier = _as_it_was(values, stamp) if tensor is first else values
            may_be_new = not (is_known_bad or is_input)
            if caller and may_be_new and self._has_spread(earlier, values, entry):
                probe = self._probe(tensor, earlier, "forward", caller.scope or caller.layer, label)
                # It was too large for a clone, or it may be a cache that the module writes.
                may_differ = stamp is None if tensor is first else len(given) > 1
                if earlier is None:
                    self._doubt = self._doubt or (None if self._found else blind_spots.OVERWRITTEN)
                elif may_differ and not layer.is_safe_builtin:
                    probe.doubt = blind_spots.OVERWRITTEN
            if probe is not None:
                probe.subject.append(call)
        return call

    def _has_spread(self, earlier: Tensor | None, argument: Tensor, entry: Entry) -> bool:
        """An argument that is invalid now was not so in the call, if the output is finite."""
        if not count_tensor(argument if earlier is None else earlier).invalid:
            return False
        outputs = (readable(tensor) for _, tensor in tensors_in(entry[3:4]))
        return not entry[3:] or any(
            each is not None and count_tensor(each).invalid for each in outputs
        )

    def _leave(self, entry: Entry, call: Call) -> None:
        for index, (path, tensor) in enumerate(tensors_in(entry[3]) if entry[3:] else ()):
            if (values := readable(tensor)) is None:
                continue
            probe = self._probes.get(id(tensor))
            if probe is None or not (probe.counts.invalid or probe.phase == "input"):
                is_stamped = call.depth and index == 0 and isinstance(entry[3], tuple | Tensor)
                earlier = self._output_as_it_was(entry, values) if is_stamped else values
                probe = self._probe(tensor, earlier, "forward", call.layer, f"output{path}")
            if call not in probe.subject:
                call.outputs.append(probe)

    def _output_as_it_was(self, entry: Entry, values: Tensor) -> Tensor | None:
        module, args, kwargs, _, stamp, _ = entry
        if (earlier := _as_it_was(values, stamp)) is not None and stamp is not None:
            return earlier
        if not count_tensor(values).invalid:
            return values
        if type(module) in self._pure_types and not (module.training or module._forward_hooks):
            with torch.inference_mode():
                return readable(module.forward(*args, **kwargs))
        if all(probe.phase == "input" for probe in self._found):
            self._doubt = blind_spots.OVERWRITTEN
        return None

    def _probe(
        self, tensor: Tensor, values: Tensor | None, phase: str, layer: Layer | None, label: str
    ) -> Probe:
        """`values` is None if they have been overwritten."""
        probe = Probe(ProbeKind.ACTIVATION, phase, layer, label, [], doubt=self._doubt)
        probe.order, self._probes[id(tensor)] = self._prober.next_order(), probe
        if values is not None:
            probe.reading = Reading(dtype_name(values), count_tensor(values))
            probe.elements = values.numel()
        if probe.counts.invalid:
            self._found.append(probe)
        return probe


def _as_it_was(values: Tensor, stamp: Stamp) -> Any:
    if isinstance(stamp, Tensor):
        return stamp
    is_same = stamp is None or (not values.is_inference() and stamp == values._version)
    return values if is_same else None

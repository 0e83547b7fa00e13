"""Probes the inputs and outputs of each module.

Reading tensors is most of the cost of watching, so two kinds of read are skipped:

- The output of a bounded module, such as ReLU, is finite if its input is.
- The tensors around built-in modules are only held, unless an overflow is near, and are read if a
  later tensor is invalid. On the CPU that is known at once. On a GPU, a conditional launch tests
  the later tensor's counts on the device.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.census.torch_layouts import version_of
from finitewatch.agent.pytorch.final_outputs import FinalOutputs
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import readable
from finitewatch.agent.steps.probes import Call, Pass, Probe, ProbeKind

_MAX_SEEN = 100_000
_MAX_HELD = 16
_STILL_HELD = 4  # after a finite tensor, since the latest may be on other branches, like q, k and v


class _Held(NamedTuple):
    probe: Probe
    tensor: torch.Tensor
    version: int


class ActivationProbes:
    def __init__(self, prober: Prober, final_outputs: FinalOutputs) -> None:
        self._final_outputs = final_outputs
        self._prober = prober
        self._seen: dict[int, tuple[Callable[[], object], int, Probe]] = {}
        self._held: dict[Probe, _Held] = {}
        self._triggers: list[Reading] = []  # pending GPU readings, taken while tensors were held

    def take_input(
        self, call: Call, caller: Call | None, place: str, tensor: torch.Tensor, into: Pass
    ) -> None:
        layer, probe = call.layer, self._known(tensor)
        if probe is None:
            label = f"{place} of {layer.name or layer.type}"
            if caller is not None:
                probe = Probe(ProbeKind.ACTIVATION, call.phase, caller.scope or caller.layer, label)
            elif tensor.grad_fn is not None and into.follows_a_model:
                probe = Probe(ProbeKind.ACTIVATION, call.phase, None, label)
            else:
                probe = Probe(ProbeKind.ACTIVATION, "input", None, f"input ({label})")
                probe.argument_of = call.graph_call
            if not self._hold(probe, tensor):
                return
        probe.subject.append(call)
        if layer.may_write_input or not self._may_defer(call, tensor, into):
            self._read(probe, into)
        if layer.is_bounded and not probe.counts.invalid:
            call.only_input = probe

    def take_output(self, call: Call, label: str, tensor: torch.Tensor, into: Pass) -> None:
        if (probe := call.only_input) is not None:
            call.only_input = None
            self._remember(tensor, probe)
            return
        if (probe := self._known(tensor)) is None:
            probe = Probe(ProbeKind.ACTIVATION, call.phase, call.layer, label)
            if not self._hold(probe, tensor):
                return
        if call not in probe.subject:
            call.outputs.append(probe)
            if not call.depth and call.layer.is_model:
                into.outputs.append(probe)
        if probe in self._held and not self._may_defer(call, tensor, into):
            if self._final_outputs.hold(probe, tensor, into):
                del self._held[probe]
                if self._held:  # read the latest held tensor in place of the deferred output
                    self._read(next(reversed(self._held)), into)
            else:
                self._read(probe, into)
        if not call.depth:
            self._final_outputs.note(probe)

    def end_call(self, call: Call, into: Pass) -> None:
        if not call.depth:
            self._seen.clear()
            self._release(list(self._held), into)
        elif self._held and not call.layer.is_safe_builtin:
            self._release([each for each in self._held if each.order >= call.first_order], into)

    def read_held(self, into: Pass) -> None:
        held, self._held, self._triggers = list(self._held.values()), {}, []
        self._prober.take_many(_unchanged(held), into)

    def _may_defer(self, call: Call, tensor: torch.Tensor, into: Pass) -> bool:
        layer = call.layer
        return bool(
            tensor.requires_grad  # autograd keeps most of these alive anyway
            and call.depth
            and layer.is_safe_builtin
            and not (layer.takes_masks or into.reads_everything or self._prober.trace)
            and tensor.dtype is not torch.float16
            and len(self._held) < _MAX_HELD
        )

    def _hold(self, probe: Probe, tensor: torch.Tensor) -> bool:
        if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
            return False
        probe.subject, probe.order = [], self._prober.next_order()
        self._held[probe] = _Held(probe, tensor, self._remember(tensor, probe))
        return True

    def _read(self, probe: Probe, into: Pass) -> None:
        held = self._held.pop(probe, None)
        if held is None or (values := readable(held.tensor)) is None:
            return
        if self._prober.take(probe, values, into).counts.invalid:
            self.read_held(into)
        elif self._held:
            if probe.reading.counts is None:
                self._triggers.append(probe.reading)
            if len(self._held) >= _MAX_HELD - 1:
                self._release(list(self._held)[:-_STILL_HELD], into)

    def _release(self, probes: list[Probe], into: Pass) -> None:
        held = [self._held.pop(probe) for probe in probes]
        if self._triggers:
            self._prober.take_many(_unchanged(held), into, only_if=self._triggers)
            if not self._held:
                self._triggers = []

    def _known(self, tensor: torch.Tensor) -> Probe | None:
        seen = self._seen.get(id(tensor))
        is_same = seen is not None and seen[0]() is tensor and seen[1] == version_of(tensor)
        return seen[2] if seen and is_same else None

    def _remember(self, tensor: torch.Tensor, probe: Probe) -> int:
        if len(self._seen) >= _MAX_SEEN:
            self._seen.clear()
        version = version_of(tensor)
        self._seen[id(tensor)] = weakref.ref(tensor), version, probe
        return version


def _unchanged(held: list[_Held]) -> list[tuple[Probe, torch.Tensor]]:
    return [
        (probe, values)
        for probe, tensor, version in held
        if version == version_of(tensor) and (values := readable(tensor)) is not None
    ]

"""Reads a model's large outputs only if the loss is invalid.

A language model's logits are as large as all the other tensors that a step reads. A tensor's read
is deferred only if, at its last read, it was a model's output and was finite.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import readable
from finitewatch.agent.steps.probes import Layer, Pass, Probe

_LARGE = 1 << 20  # elements
_MAX_REMEMBERED = 64

_Key = tuple[str, str | None, str]  # the model, the module and the label


class _Waiting(NamedTuple):
    probe: Probe
    values: torch.Tensor
    version: int
    into: Pass


class FinalOutputs:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._last_read: dict[_Key, Reading] = {}
        self._overwritten: set[_Key] = set()  # outputs that the job changes before its loss
        self.waiting: dict[Probe, _Waiting] = {}
        self.after_reading: list[Callable[[], None]] = []  # not run after a conditional read

    def note(self, probe: Probe) -> None:
        """Remembers an output of an outermost call, so that its next read can be deferred."""
        has_room = len(self._last_read) < _MAX_REMEMBERED
        if probe.elements >= _LARGE and has_room and probe.layer and _is_explainable(probe.layer):
            self._last_read[_key(probe)] = probe.reading

    def hold(self, probe: Probe, tensor: torch.Tensor, into: Pass) -> bool:
        key = _key(probe)
        reading = self._last_read.get(key)
        if reading is None or reading.counts is None or reading.counts.invalid:
            return False
        is_tight = into.is_near_overflow or tensor.dtype is torch.float16 or self._prober.trace
        if is_tight or key in self._overwritten or not tensor.requires_grad:
            return False
        if (values := readable(tensor)) is None or values is not tensor:
            return False
        self.waiting[probe] = _Waiting(probe, values.detach(), values._version, into)
        into.unread.append(probe)
        return True

    def read(self, only_if: Sequence[Reading] | None = None) -> None:
        if not self.waiting:
            return
        waiting, callbacks = list(self.waiting.values()), self.after_reading
        self.forget()
        for probe, values, version, into in waiting:
            if values._version != version:
                self._overwritten.add(_key(probe))
            self._prober.take_many([(probe, values)], into, only_if or None)
        for callback in () if only_if else callbacks:
            callback()

    def forget(self) -> None:
        self.waiting, self.after_reading = {}, []


def _is_explainable(layer: Layer) -> bool:
    """Whether the origin can still be found if this module's output is never read.

    That happens when the loss ignores a NaN, which the backward pass then spreads. A safe built-in
    module only propagates such a NaN, and compiled code is run again.
    """
    return layer.is_safe_builtin or layer.is_compiled


def _key(probe: Probe) -> _Key:
    layer = probe.layer
    return (layer.model, layer.name, probe.label) if layer else ("", None, probe.label)

"""Probes the gradients of a backward pass.

The CPU answers at once, so there two large reads wait until something else shows that they are
needed: the gradient of the model's output, and those of built-in modules' weights.
"""

from collections.abc import Mapping
from typing import Any

import torch

from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import readable
from finitewatch.agent.pytorch.weights import Slot, Weights
from finitewatch.agent.steps.probes import Layer, Pass, Probe, ProbeKind, Tap

_LARGE = 1 << 20  # elements


class Gradients:
    def __init__(self, prober: Prober, weights: Weights, untapped: Mapping[Layer, Layer]) -> None:
        self._prober = prober
        self._weights = weights
        self._untapped = untapped
        self._taps_reached = 0
        self._first: tuple[Probe, torch.Tensor] | None = None
        self._put_off: dict[Slot, Probe] = {}

    def begin_backward(self) -> None:
        self._taps_reached, self._first = -1, None

    def take_tapped(self, tap: Tap, gradient: Any, into: Pass) -> None:
        tap.of_pass.is_reached = tap.is_reached = True
        if (values := readable(gradient)) is None:
            return
        probe = Probe(ProbeKind.GRADIENT, "backward", None, "gradient of an activation", tap)
        self._taps_reached += 1
        is_large = values.numel() >= _LARGE and self._prober.answers_at_once(values)
        may_wait = is_large and not into.is_near_overflow
        if self._taps_reached == 0 and may_wait and self._prober.trace is None:
            probe.order, self._first = self._prober.next_order(), (probe, values)
        else:
            tap.reading = self._prober.take(probe, values, into).reading

    def take_local(self, slot: Slot, gradient: Any, into: Pass) -> None:
        if (values := readable(gradient)) is not None:
            self._prober.take(self._probe(ProbeKind.WEIGHT_GRADIENT, slot), values, into)

    def end_backward(self, into: Pass, *, expects_update: bool) -> None:
        """An update shows a bad gradient in the weights, if no scaler or loop may skip it."""
        is_suspect = (
            ProbeKind.GRADIENT in into.kinds
            or ProbeKind.LOSS in into.kinds
            or into.is_near_overflow
        )
        if self._first is not None and (is_suspect or not self._taps_reached):
            self._prober.take(*self._first, into)
        self._first, self._taps_reached, self._put_off = None, 0, {}
        may_wait = expects_update and not is_suspect and ProbeKind.GRADIENT not in into.kinds
        pairs = []
        for slot, values in self._weights.gradients():
            probe = self._probe(
                ProbeKind.REDUCED_GRADIENT if slot.hooked else ProbeKind.WEIGHT_GRADIENT, slot
            )
            probe.order = self._prober.next_order()
            is_safe = slot.layer is not None and slot.layer.is_safe
            if may_wait and is_safe and self._prober.answers_at_once(values):
                self._put_off[slot] = probe
            else:
                pairs.append((probe, values))
        self._prober.take_many(pairs, into)

    def after_update(self, into: Pass) -> None:
        if self._put_off and ProbeKind.WEIGHT in into.kinds:
            put_off, self._put_off = self._put_off, {}
            pairs = [
                (put_off[s], values) for s, values in self._weights.gradients() if s in put_off
            ]
            self._prober.take_many(pairs, into)

    def _probe(self, kind: ProbeKind, slot: Slot) -> Probe:
        # A built-in module only passes on what the code that used its output has made.
        layer = slot.layer and self._untapped.get(slot.layer, slot.layer)
        return Probe(kind, "backward", layer, f"gradient of {slot.name}", slot)

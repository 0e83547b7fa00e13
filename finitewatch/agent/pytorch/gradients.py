"""Probes the gradients of a backward pass.

Two large reads are deferred, and made only if another tensor is invalid: the gradient of the
model's output (the first gradient of the pass), and the gradients of the weights.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.pytorch.calls import ModuleCalls
from finitewatch.agent.pytorch.gradient_norms import GradientNorms
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import readable
from finitewatch.agent.pytorch.weights import WeightProbes, WeightSlot
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import GradientTap, GraphResult, Layer, Pass, Probe, ProbeKind
from finitewatch.protocol.tensor_records import KnownCause

_LARGE = 1 << 20  # elements
_NORM, _FIGURE = "norm of the gradients", "gradient_norm"
_LEAVING = "gradient that leaves compiled code"


class GradientProbes:
    def __init__(self, prober: Prober, weights: WeightProbes, calls: ModuleCalls) -> None:
        self._prober = prober
        self._weights = weights
        self._calls = calls
        self._norms = GradientNorms(prober)
        self._is_first = False
        self._first: tuple[Probe, torch.Tensor] | None = None
        self._is_first_followed = False
        self._deferred: dict[WeightSlot, int] = {}  # the order of each one's probe
        self._has_left_graph = False
        self.has_compiled_code = False
        self._doubt: str | None = None
        self._is_clipped = False  # by PyTorch's function, since the last update
        self._job_changes_them = False  # with its own code, so a deferred read would be too late

    def begin_backward(self, doubt: str | None) -> None:
        self._doubt = doubt
        self._is_first, self._first, self._is_first_followed = True, None, False
        self._has_left_graph = False

    def take_tapped(self, tap: GradientTap, gradient: Any, into: Pass) -> None:
        tap.of_pass.is_reached = tap.is_reached = True
        if (values := readable(gradient)) is None:
            return
        probe = Probe(ProbeKind.GRADIENT, "backward", None, "gradient of an activation", tap)
        is_first, self._is_first = self._is_first, False
        may_defer = values.numel() >= _LARGE and not into.is_near_overflow
        if is_first and may_defer and self._prober.trace is None:
            probe.order, self._first = self._prober.next_order(), (probe, values)
        else:
            tap.reading = self._prober.take(probe, values, into).reading
            # The gradient of a second output is not computed from the first, so says nothing of it.
            is_output = tap.scope is None and not tap.consumers
            self._resolve_first(None if is_output else [tap.reading], into)

    def take_leaving(
        self, result: GraphResult, layer: Layer, gradients: Iterable[Any], into: Pass
    ) -> list[Reading]:
        """Probes the gradients of a compiled graph's inputs, which include its weights."""
        pairs = [
            (Probe(ProbeKind.GRADIENT, "backward", layer, _LEAVING, graph_result=result), values)
            for gradient in gradients
            if (values := readable(gradient)) is not None
        ]
        self._prober.take_many(pairs, into)
        readings, self._has_left_graph = [probe.reading for probe, _ in pairs], True
        self._resolve_first(readings, into)
        return readings

    def take_local(self, slot: WeightSlot, gradient: Any, into: Pass) -> None:
        if (values := readable(gradient)) is not None:
            self._prober.take(self._probe(ProbeKind.WEIGHT_GRADIENT, slot), values, into)

    def end_backward(self, into: Pass, *, expects_update: bool) -> None:
        """With `expects_update`, a bad gradient will show in the weights, so reads can wait."""
        prober, kinds = self._prober, (ProbeKind.GRADIENT, ProbeKind.LOSS)
        is_at_risk = into.is_near_overflow or not into.kinds.isdisjoint(kinds)
        if self._first is not None and (is_at_risk or not self._is_first_followed):
            prober.take(*self._first, into)
        self._first, self._is_first, self._deferred = None, False, {}
        may_defer = expects_update and not (is_at_risk or self._job_changes_them)
        may_defer = may_defer and ProbeKind.GRADIENT not in into.kinds
        pairs, already_read = [], []
        for slot, values in self._weights.gradients():
            is_builtin = slot.layer is not None and slot.layer.is_safe_builtin
            if (
                may_defer
                and (is_builtin or self._doubt_of(slot))
                and prober.answers_at_once(values)
            ):
                self._deferred[slot] = prober.next_order()
                continue
            probe = self._final_probe(slot, prober.next_order())
            if probe.doubt and self._has_left_graph and not slot.hooked:
                already_read.append((probe, values))
            else:
                pairs.append((probe, values))
        prober.take_many(already_read, into, only_if=prober.gradients[:])
        prober.take_many(pairs, into)

    def take_norm(self, norm: Any, into: Pass) -> None:
        """PyTorch is about to clip the gradients, which would spread one NaN over all of them."""
        if (values := readable(norm)) is None:
            return
        self._job_changes_them |= not self._is_clipped and self._are_changed()
        self._is_clipped, cause = True, KnownCause.GRADIENT_NORM
        probe = Probe(ProbeKind.CHANGED_GRADIENT, "optimizer", None, _NORM, known_cause=cause)
        reading = self._prober.take(probe, values, into).reading
        self._prober.add(Probe(ProbeKind.FIGURE, "optimizer", None, _FIGURE, reading=reading), into)
        if probe.counts.invalid:
            self._read_deferred(into, None)

    def after_update(self, optimizer: Any, into: Pass) -> None:
        """Reads the new weights, and then the gradients that may explain a bad one."""
        is_clipped, self._is_clipped = self._is_clipped, False
        are_changed = not is_clipped and self._are_changed()
        self._job_changes_them |= are_changed
        order = self._prober.next_order()
        weights = self._weights.check_updated(optimizer, self._prober, into)
        if not is_clipped:
            self._norms.measure(optimizer, into)
        has_damage = ProbeKind.WEIGHT in into.kinds
        if has_damage and self._deferred:
            self._read_deferred(into, blind_spots.READ_LATE if self._job_changes_them else None)
        elif has_damage or (self._job_changes_them and weights and weights[0].counts is None):
            cause = KnownCause.CHANGED_GRADIENTS
            first = Probe(ProbeKind.CHANGED_GRADIENT, "optimizer", None, "", known_cause=cause)
            pairs = [
                (
                    replace(first, label=f"gradient of {slot.name}", subject=slot, order=order),
                    values,
                )
                for slot, values in self._weights.gradients()
            ]
            self._prober.take_many(pairs, into, only_if=weights)

    def _are_changed(self) -> bool:
        return self._weights.were_gradients_used(or_weights_changed=False)

    def _read_deferred(self, into: Pass, doubt: str | None) -> None:
        deferred, self._deferred = self._deferred, {}
        pairs = [
            (self._final_probe(slot, deferred[slot]), values)
            for slot, values in (self._weights.gradients() if deferred else ())
            if slot in deferred
        ]
        for probe, _ in pairs:
            probe.doubt = probe.doubt or doubt
        self._prober.take_many(pairs, into)

    def _resolve_first(self, later: list[Reading] | None, into: Pass) -> None:
        """Decides whether to read the deferred first gradient, from the gradients that follow it.

        On the CPU the decision waits for the end of the pass. On a GPU the tensor's memory is
        needed sooner, so a conditional read is launched at once.
        """
        if self._first is None:
            return
        if self._prober.answers_at_once(self._first[1]):
            self._is_first_followed |= bool(later)
            return
        first, self._first = self._first, None
        self._prober.take_many([first], into, only_if=later and [*self._prober.losses, *later])

    def _probe(self, kind: ProbeKind, slot: WeightSlot) -> Probe:
        # A built-in module only propagates a bad gradient, so blame the code that used its output.
        layer = slot.layer and self._calls.untapped.get(slot.layer, slot.layer)
        label = f"gradient of {slot.name}"
        return Probe(kind, "backward", layer, label, slot, doubt=self._doubt_of(slot))

    def _final_probe(self, slot: WeightSlot, order: int) -> Probe:
        """For `.grad` after the backward pass, which in a distributed job has been reduced."""
        kind = ProbeKind.REDUCED_GRADIENT if slot.hooked else ProbeKind.WEIGHT_GRADIENT
        probe = self._probe(kind, slot)
        probe.order = order
        return probe

    def _doubt_of(self, slot: WeightSlot) -> str | None:
        is_hidden = self.has_compiled_code and slot.layer not in self._calls.entered
        return self._doubt or (blind_spots.NOT_RERUN if is_hidden else None)

"""Filters out the invalid values that healthy turns also have, and picks the module to blame."""

import math
from collections.abc import Sequence

from finitewatch.agent.census.formats import FORMATS
from finitewatch.agent.steps.probes import Call, GradientTap, Layer, Probe, ProbeKind

_MAX_REMEMBERED = 10_000
_FORWARD = (ProbeKind.ACTIVATION, ProbeKind.SENT, ProbeKind.CONTRIBUTED, ProbeKind.RECEIVED)

_Key = tuple[ProbeKind, str | None, str]


class HealthyBaseline:
    """Remembers which tensors hold invalid values in healthy turns, such as attention masks."""

    def __init__(self) -> None:
        self._masks: set[_Key] = set()  # never forgotten, since only some batches have padding
        self._others: set[_Key] = set()  # with NaN or +Inf, in the latest healthy turn

    def sharing_masks(self) -> "HealthyBaseline":
        other = HealthyBaseline()
        other._masks = self._masks
        return other

    def learn(self, found: Sequence[Probe]) -> None:
        self._others = {_key(probe) for probe in found if not probe.counts.has_no_nan_or_posinf}
        if len(self._masks) < _MAX_REMEMBERED:
            self._masks.update(_key(probe) for probe in found if probe.counts.has_no_nan_or_posinf)

    def unexpected(self, found: Sequence[Probe], *, is_loss_finite: bool) -> list[Probe]:
        return [probe for probe in found if not self._is_expected(probe, is_loss_finite)]

    def _is_expected(self, probe: Probe, is_loss_finite: bool) -> bool:
        if probe.graph_result and (cause := probe.cause):
            is_mask = probe.counts.has_no_nan_or_posinf and probe.kind in _FORWARD
            return cause.is_declared or (is_mask and (cause.is_mask or is_loss_finite))
        if probe.kind not in _FORWARD:
            return probe.kind is ProbeKind.GRADIENT and _key(probe) in self._others
        if _key(probe) in self._others:
            return True
        return probe.counts.has_no_nan_or_posinf and (
            is_loss_finite or _key(probe) in self._masks or _looks_like_a_mask(probe)
        )


def layer_to_blame(probe: Probe) -> Layer | None:
    """Blames a bad gradient on the code that used the activation, not on the activation's maker.

    In `sqrt(linear(x))`, the gradient of the linear layer's output is computed by `sqrt`.
    """
    if probe.kind is not ProbeKind.GRADIENT or probe.subject is None:
        return probe.layer
    tap: GradientTap = probe.subject
    ran = [call for call in tap.consumers if any(each.is_reached for each in call.output_taps)]
    candidates = [
        call for call in ran if not call.layer.is_safe_builtin or _may_have_overflowed(call)
    ]
    return max(reversed(candidates), key=lambda call: call.depth).layer if candidates else tap.scope


def _may_have_overflowed(call: Call) -> bool:
    readings = [tap.reading for tap in call.output_taps if tap.reading]
    return any(
        each.counts.abs_max > math.sqrt(FORMATS[each.dtype].max)
        for each in readings
        if each.counts and each.dtype in FORMATS
    )


def _key(probe: Probe) -> _Key:
    layer = layer_to_blame(probe)
    return probe.kind, layer.name if layer else None, probe.label


def _looks_like_a_mask(probe: Probe) -> bool:
    """Recognises a mask that no healthy turn has shown yet. An overflow passes no test here."""
    if probe.counts.abs_max == 0 and probe.counts.neginf < probe.elements:
        return True
    return any(
        (call.layer.takes_masks and probe.counts.neginf > 1)
        or (call.outputs and all(each.is_read and not each.counts.invalid for each in call.outputs))
        for call in probe.subject or ()
    )

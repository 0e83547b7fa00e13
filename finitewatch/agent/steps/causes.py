"""Adds what else is known about an origin, so that the advice can fit it."""

from collections.abc import Sequence

from finitewatch.agent.steps.blame import layer_to_blame
from finitewatch.agent.steps.probes import Layer, Probe, ProbeKind
from finitewatch.agent.steps.rows import Row
from finitewatch.protocol.tensor_records import KnownCause


def cause_columns(
    origin: Probe,
    harmless: Sequence[Probe],
    never_finite: Sequence[Probe],
    *,
    has_worked: bool = False,
) -> Row:
    """`harmless` has the invalid tensors that healthy passes have too."""
    parameter = origin.label if origin.kind is ProbeKind.WEIGHT else origin.parameter
    if origin.known_cause or parameter:
        return {"cause": origin.known_cause, "parameter": parameter}
    if (weight := weight_read_by(origin, never_finite)) is not None:
        is_cache = has_worked and weight.phase == "forward"  # the phase of a buffer's probe
        cause = KnownCause.UNWRITTEN_CACHE if is_cache else KnownCause.BAD_FROM_START
        return {"cause": cause, "parameter": weight.label}
    layer = _layer_of(origin)
    if layer is None or origin.phase != "forward":
        return {}
    given = (p for p in harmless if p.kind is ProbeKind.ACTIVATION and p.counts.nan)
    if any(call.layer is layer for probe in given for call in probe.subject or ()):
        return {"cause": KnownCause.UNWRITTEN_CACHE}
    only_multiplies = layer.is_safe_builtin and layer.type.startswith(("Linear", "Conv"))
    return {"cause": KnownCause.OVERFLOW} if only_multiplies else {}


def weight_read_by(origin: Probe, weights: Sequence[Probe]) -> Probe | None:
    """The weight that the origin's module holds, itself or in a container of parameters."""
    layer = _layer_of(origin)
    if layer is None or layer.name is None or origin.phase != "forward":
        return None
    prefix = layer.name and f"{layer.name}."
    inside = [
        weight
        for weight in weights
        if weight.layer and weight.layer.model_id == layer.model_id
        if weight.label.startswith(prefix)
    ]
    held_directly = (weight for weight in inside if weight.layer is layer)
    in_containers = (w for w in inside if w.layer and w.layer.type.startswith("Parameter"))
    return next(held_directly, None) or next(in_containers, None)


def _layer_of(origin: Probe) -> Layer | None:
    return origin.cause.layer if origin.cause is not None else layer_to_blame(origin)

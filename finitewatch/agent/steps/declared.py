"""Matches probes against the `--expect` patterns, which declare NaN and Inf to be intended.

Declared values are counted, but are never an origin. Only invalid tensors are looked up here, and
no pattern covers a loss.
"""

from collections.abc import Sequence
from functools import lru_cache

from finitewatch.agent.steps.probes import Layer, Probe, ProbeKind
from finitewatch.protocol.patterns import covers, matches

_INPUT = "input"
_ARGUMENTS = (_INPUT, "argument ")
_OF_A_SLOT = (
    ProbeKind.WEIGHT,
    ProbeKind.WEIGHT_GRADIENT,
    ProbeKind.REDUCED_GRADIENT,
    ProbeKind.CHANGED_GRADIENT,
)


class DeclaredPatterns:
    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.patterns = patterns

    def has_probe(self, probe: Probe) -> bool:
        if not self.patterns:
            return False
        if probe.kind in _OF_A_SLOT and probe.subject is not None:
            return _has_name(self.patterns, probe.subject.name)
        if probe.kind is ProbeKind.GRADIENT:
            # A gradient that leaves the module is not covered, since it reaches other weights.
            return probe.subject is not None and self._has_layer(probe.subject.scope)
        if probe.kind is ProbeKind.ACTIVATION and _has_argument(self.patterns, probe.label):
            return True
        return self._has_layer(probe.layer)

    def has_operator(self, phase: str, layer: Layer | None) -> bool:
        if phase == "input":
            return _INPUT in self.patterns
        return phase != "backward" and self._has_layer(layer)

    def _has_layer(self, layer: Layer | None) -> bool:
        return layer is not None and layer.name is not None and _has_name(self.patterns, layer.name)


def without_propagated(found: list[Probe], declared: Sequence[Probe]) -> list[Probe]:
    """Drops the outputs of built-in modules that only propagate a declared invalid input."""
    invalid, propagated = set(found), set()
    waiting = [probe for probe in declared if probe.kind is ProbeKind.ACTIVATION]
    while waiting:
        for call in waiting.pop().subject:
            for output in call.outputs if call.layer.is_safe_builtin else ():
                if output.layer is call.layer and output in invalid and output not in propagated:
                    propagated.add(output)
                    waiting.append(output)
    return [probe for probe in found if probe not in propagated]


@lru_cache(maxsize=16_384)
def _has_name(patterns: tuple[str, ...], name: str) -> bool:
    return any(covers(pattern, name) for pattern in patterns)


@lru_cache(maxsize=16_384)
def _has_argument(patterns: tuple[str, ...], label: str) -> bool:
    """Only patterns that start with `input` or `argument ` match the label of an argument.

    Otherwise `*norm*`, meant for modules, would also cover a bad batch given to `norm`.
    """
    if _INPUT in patterns and label.startswith(_INPUT):
        return True
    return any(each.startswith(_ARGUMENTS) and matches(each, label) for each in patterns)

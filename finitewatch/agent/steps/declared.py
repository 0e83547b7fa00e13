"""The values that the job's owner has declared expected. They are counted, and are no evidence.

Only a tensor that was found invalid is looked up here. A loss is never expected.
"""

from collections.abc import Sequence
from functools import lru_cache

from finitewatch.agent.steps.probes import Layer, Probe, ProbeKind
from finitewatch.protocol.patterns import covers, matches

_INPUT = "input"
_ARGUMENTS = (_INPUT, "argument ")
_OF_A_SLOT = (ProbeKind.WEIGHT, ProbeKind.WEIGHT_GRADIENT, ProbeKind.REDUCED_GRADIENT)


class DeclaredPatterns:
    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.patterns = patterns

    def has_probe(self, probe: Probe) -> bool:
        if not self.patterns:
            return False
        if probe.kind in _OF_A_SLOT:
            return _has_name(self.patterns, probe.subject.name)
        if probe.kind is ProbeKind.GRADIENT:
            # One that leaves the module reaches other weights, and is a fault of that module's.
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
    """A built-in module that is given an expected NaN hands it on, and is not to blame for that."""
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
    """`*norm*` is meant for modules, and not for the bad batch that one of them is given."""
    if _INPUT in patterns and label.startswith(_INPUT):
        return True
    return any(each.startswith(_ARGUMENTS) and matches(each, label) for each in patterns)

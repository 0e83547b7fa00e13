"""Turns the counts of one jitted call into the probes of a pass."""

from dataclasses import dataclass
from typing import Any

from finitewatch.agent.census.counts import Counts, Reading, headroom
from finitewatch.agent.jax.measure import Measurement
from finitewatch.agent.jax.program import Layers, Program, Watched
from finitewatch.agent.jax.rerun import Blame, Rerun
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import MinHeadroom, Pass, Probe, ProbeKind, Series
from finitewatch.protocol.tensor_records import KnownCause

_PHASES = {
    ProbeKind.ACTIVATION: "forward",
    ProbeKind.LOSS: "loss",
    ProbeKind.WEIGHT_GRADIENT: "backward",
    ProbeKind.WEIGHT: "optimizer",
}
_ORDERS_PER_CALL = 1 << 20
_MAX_RERUNS = 8  # in a row, for a job that keeps skipping bad steps or answering with NaN


@dataclass(slots=True)
class Measured:
    program: Program
    into: Pass
    watched: list[Watched]
    measurement: Measurement
    inputs: list[Any] | str  # for a rerun, or the reason why there is none


class EvidenceBuilder:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._order = self._reruns = 0
        self._damaged: dict[Program, set[str]] = {}
        self._finite: set[str] = set()  # the weights that have been seen finite

    def first_order(self) -> int:
        self._order += _ORDERS_PER_CALL
        return self._order

    def add(self, call: Measured) -> None:
        into, measurement, bad = call.into, call.measurement, []
        rows = zip(
            call.watched, measurement.counts(), measurement.dtypes, measurement.sizes, strict=True
        )
        for watched, (counts, is_negative), dtype, size in rows:
            into.elements += size
            if counts.invalid:
                probe = Probe(watched.kind, _PHASES[watched.kind], watched.layer, watched.label, [])
                probe.reading, probe.elements = Reading(dtype, counts), size
                into.totals[probe.phase] = counts.plus(into.totals.get(probe.phase, Counts()))
                bad.append((watched.position, probe))
            else:
                self._add_finite(watched, counts.abs_max, is_negative, dtype, into)
        was_damaged = any(self._damaged.values())
        bad = self._without_known_damage(call, bad)
        self._reruns = self._reruns + 1 if bad else 0
        if not bad:
            return
        bad.sort(key=lambda each: list(_PHASES).index(each[1].kind))
        probes = [probe for _, probe in bad]
        into.outputs = [probe for probe in probes if probe.kind is ProbeKind.ACTIVATION]
        if not (was_damaged or into.found):
            probes = self._with_origin(call, bad)
        for probe in probes:
            probe.order = into.first_order + len(into.found) + 1
            into.found.append(probe)

    def _add_finite(
        self, watched: Watched, abs_max: float, is_negative: bool, dtype: str, into: Pass
    ) -> None:
        if watched.kind is ProbeKind.LOSS:
            into.figures |= {"loss": abs_max, "negative loss": float(is_negative)}
        elif watched.kind is ProbeKind.WEIGHT:
            self._finite.add(watched.label)
            into.magnitudes[Series(watched.layer, watched.label, True)] = abs_max
            ratio, least = headroom(abs_max, dtype), into.min_headroom
            if ratio is not None and (least is None or ratio < least.headroom):
                name = watched.layer.name if watched.layer else None
                into.min_headroom = MinHeadroom(ratio, abs_max, dtype, name, watched.label)

    def _without_known_damage(
        self, call: Measured, bad: list[tuple[int, Probe]]
    ) -> list[tuple[int, Probe]]:
        """A weight with -Inf alone that was never finite is a mask."""
        if not any(each.kind is ProbeKind.WEIGHT for each in call.watched):
            return bad
        weights = (probe for _, probe in bad if probe.kind is ProbeKind.WEIGHT)
        damaged = {p.label for p in weights if p.label in self._finite or p.counts[:2] != (0, 0)}
        new = damaged - self._damaged.pop(call.program, set())
        self._damaged |= {call.program: damaged} if damaged else {}
        call.into.damaged = sum(map(len, self._damaged.values()))
        return [(at, p) for at, p in bad if p.kind is not ProbeKind.WEIGHT or p.label in new]

    def _with_origin(self, call: Measured, bad: list[tuple[int, Probe]]) -> list[Probe]:
        probes = [probe for _, probe in bad]
        blame = self._rerun(call, [position for position, _ in bad])
        if isinstance(blame, str):
            probes[0].doubt = blame
            return probes
        cause = blame.cause
        # The weight or gradient that is nearest to the cause comes first among its kind.
        home = (cause.layer and cause.layer.name) or ""
        kinds = list(_PHASES)
        probes.sort(
            key=lambda p: (
                kinds.index(p.kind),
                not f"{p.layer and p.layer.name}.".startswith(f"{home}."),
            )
        )
        nearest = next((p for p in probes if p.layer and p.kind is not ProbeKind.ACTIVATION), None)
        if cause.phase == "optimizer" and nearest is not None:
            nearest.cause = cause
            return [nearest, *(probe for probe in probes if probe is not nearest)]
        origin = Probe(ProbeKind.ACTIVATION, cause.phase, cause.layer, f"result of {cause.op}", [])
        origin.reading, origin.elements = Reading(cause.dtype, cause.counts), cause.elements
        origin.cause = cause
        origin.parameter = nearest.label.removeprefix("gradient of ") if nearest else None
        if blame.input in call.program.weights:
            origin.parameter = call.program.weights[blame.input].label
            is_new = origin.parameter not in self._finite
            origin.known_cause = KnownCause.BAD_FROM_START if is_new else None
        elif blame.input is not None:
            argument = call.program.jaxpr.jaxpr.debug_info.arg_names[blame.input]
            origin.label = f"input ({argument} of {call.program.name})"
        call.into.totals[cause.phase] = cause.counts.plus(
            call.into.totals.get(cause.phase, Counts())
        )
        return [origin, *probes]

    def _rerun(self, call: Measured, positions: list[int]) -> Blame | str:
        if isinstance(call.inputs, str):
            return call.inputs
        if self._reruns > _MAX_RERUNS:
            return blind_spots.not_rerun("the calls before it were bad too")
        try:
            blames = Rerun(call.program, self._layers).run(call.inputs)
        except Exception as error:  # such as too little memory
            return blind_spots.not_rerun(f"{error!r:.300}")
        found = [blame for position in positions if (blame := blames[position]) is not None]
        return min(found, key=lambda blame: blame.cause.order, default=blind_spots.NOT_REPEATED)

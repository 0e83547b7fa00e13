"""Builds the tensor records of each finished turn.

The daemon decides whether a fault pages. This module only marks the bad turns, and groups
consecutive ones into a fault. Turns in which only buffers are damaged form a separate fault, so
that a daemon that expects NaN in those buffers still learns the origin of the next fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from finitewatch.agent.census.counts import Counts, Reading
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.blame import HealthyBaseline, layer_to_blame
from finitewatch.agent.steps.declared import without_propagated
from finitewatch.agent.steps.probes import Cause, GraphResult, Layer, Probe, ProbeKind
from finitewatch.agent.steps.turns import Turn
from finitewatch.protocol.tensor_records import KINDS, MAX_COUNT, Record, Role

Row = dict[str, Any]
_Reruns = dict[tuple[int, str], Cause | str]

_TRACED_TURNS = 2  # how many turns of a fault report single tensors, not only totals
_GRADIENTS = {ProbeKind.WEIGHT_GRADIENT, ProbeKind.REDUCED_GRADIENT}
_LOSSES = {ProbeKind.LOSS, ProbeKind.INFERRED_LOSS}
_FROM_OTHERS = (ProbeKind.RECEIVED, ProbeKind.REDUCED_GRADIENT)


@dataclass(slots=True)
class _Fault:
    turn: int
    step: int
    is_only_skips: bool  # nothing worse than skipped updates has happened
    is_only_buffers: bool
    has_damage: bool = False


class StepRecordBuilder:
    def __init__(
        self,
        on_healthy: Callable[[Sequence[Probe]], None],
        origin_candidates: Callable[[list[Probe]], list[Probe]],
    ) -> None:
        self._on_healthy, self._origin_candidates = on_healthy, origin_candidates
        self._baseline = HealthyBaseline()
        self._turn = self._bad_losses = self._skips = self._damaged = 0
        self._buffers: str | None = None
        self._fault: _Fault | None = None

    @property
    def is_diverged(self) -> bool:
        """Whether the turns that follow will only repeat a fault whose origin is known."""
        return (self._damaged > 0 and self._buffers is None) or self._bad_losses > _TRACED_TURNS

    def records(self, turn: Turn) -> list[Row]:
        found, declared = _take_found(turn)
        for each in turn.passes:
            if each.damaged is not None:
                self._damaged, self._buffers = each.damaged, each.damaged_buffers
        has_backward = any(each.has_backward for each in turn.passes)
        has_loss = any(each.has_loss for each in turn.passes)
        kinds = {probe.kind for probe in found}
        graphs = [each for each in turn.passes if each.graph]
        # A loop may skip its backward pass, or run it on a stand-in for a bad loss.
        is_abandoned = bool(graphs) and not any(each.is_reached for each in graphs)
        is_abandoned = is_abandoned and (has_backward or not (has_loss or turn.is_last))
        is_loss_finite = has_loss and not (is_abandoned or kinds & _LOSSES)
        unexpected = self._baseline.unexpected(found, is_loss_finite=is_loss_finite)
        is_training = has_backward or any(each.in_training_mode for each in graphs)
        # Evaluation at the end is not reported as a step, unless the job may have died of its NaN.
        is_explained = self._fault is not None and not self._fault.is_only_buffers
        is_idle = not is_training and (not unexpected or is_explained)
        if turn.is_evaluation or (turn.is_last and is_idle):
            return _totals(turn, [])

        has_bad_weights = self._damaged > 0 and self._buffers is None
        # A skipped update counts even if its invalid gradient was declared: the step is lost.
        gradients = [probe for probe in (*found, *declared) if probe.kind in _GRADIENTS]
        is_skip = bool(gradients) and not (turn.was_updated or has_bad_weights)
        has_bad_loss = bool(kinds & _LOSSES) or (is_abandoned and _has_nan_activation(unexpected))
        self._bad_losses = self._bad_losses + 1 if has_bad_loss else 0
        self._skips = self._skips + 1 if is_skip else 0
        has_new_damage = self._damaged > 0 and ProbeKind.WEIGHT in kinds
        is_severe = has_bad_loss or has_bad_weights or has_new_damage
        has_sent = any(probe.kind is ProbeKind.SENT for probe in unexpected)
        is_cut_short = turn.is_last and not has_loss and bool(unexpected)
        is_step_ok = not (has_bad_loss or has_bad_weights or is_skip or has_sent or is_cut_short)
        is_healthy = is_step_ok and not has_new_damage
        if is_healthy:
            self._baseline.learn(found)
            self._on_healthy(found)
        if is_step_ok and not self._damaged:
            self._fault = None
        elif (
            self._fault is None
            or self._fault.is_only_buffers != is_step_ok
            # A skipped update changes no weights, so a severe turn after it is a new fault.
            or (is_severe and (self._fault.is_only_skips or is_step_ok))
        ):
            self._fault = _Fault(self._turn, turn.step, not is_severe, is_only_buffers=is_step_ok)

        shared: Row = {"turn": self._turn, "step": turn.step}
        rows = []
        if self._fault is not None:
            shared |= {"fault_turn": self._fault.turn, "fault_step": self._fault.step}
            if self._buffers is not None:
                shared |= {"damaged": self._damaged, "damaged_buffers": self._buffers}
                shared["only_buffers"] = int(is_step_ok)
            first_order = turn.passes[0].first_order
            invalid = unexpected or found or gradients
            candidates = [] if is_healthy else self._origin_candidates(invalid)
            for probe, role in self._assign_roles(candidates):
                note = (_doubt(probe) or turn.doubt) if role is Role.ORIGIN else None
                rows.append(_row(probe, role, first_order) | {"note": note})
        self._turn += 1
        rows = [row | shared for row in rows] + _totals(turn, rows)
        return [*rows, self._summary(turn) | shared]

    def _assign_roles(self, unexpected: list[Probe]) -> list[tuple[Probe, Role]]:
        fault = self._fault
        assert fault is not None
        reported: list[tuple[Probe, Role]] = []
        if unexpected and fault.turn == self._turn:
            first = unexpected[0]
            reported.append((first, Role.RECEIVED if first.kind in _FROM_OTHERS else Role.ORIGIN))
        if self._turn - fault.turn < _TRACED_TURNS:
            first_nan = [probe for probe in unexpected if probe.counts.nan][:1]
            first_of_each = {probe.phase: probe for probe in reversed(unexpected)}.values()
            spread = dict.fromkeys([*unexpected[: 2 * len(reported)], *first_nan, *first_of_each])
            reported += [
                (probe, Role.SPREAD)
                for probe in sorted(spread, key=lambda probe: probe.order)[len(reported) :]
                if probe.kind is not ProbeKind.WEIGHT
            ]
        damage = next((probe for probe in unexpected if probe.kind is ProbeKind.WEIGHT), None)
        if damage is not None and not fault.has_damage:
            fault.has_damage = True
            reported.append((damage, Role.DAMAGE))
        return reported

    def _summary(self, turn: Turn) -> Row:
        scales = [each.loss_scale for each in turn.passes if each.loss_scale is not None]
        row: Row = {
            "record": Record.STEP,
            "step_source": turn.step_source,
            "elements": min(sum(each.elements for each in turn.passes), MAX_COUNT),
            "bad_losses": self._bad_losses,
            "skips": self._skips,
            "damaged": self._damaged,
            "loss_scale": scales[-1] if scales else None,
            "seconds": turn.seconds,
            "profiled_seconds": turn.profiled_seconds,
        }
        minima = [each.min_headroom for each in turn.passes if each.min_headroom]
        return row | min(minima, key=lambda each: each.headroom)._asdict() if minima else row


def _take_found(turn: Turn) -> tuple[list[Probe], list[Probe]]:
    """Removes the turn's invalid probes, and returns the undeclared and the declared ones."""
    found, declared = [], []
    for each in turn.passes:
        had_its_loss = each.is_reached or each.has_backward
        found += [p for p in each.found if not (had_its_loss and p.kind is ProbeKind.INFERRED_LOSS)]
        declared += each.declared
        each.found, each.declared = [], []  # breaks the cycle probe -> tap -> pass
    if declared:
        found = without_propagated(found, declared)
    _fill_recorded(turn, found)
    _add_causes([probe for probe in found if probe.graph_result], turn)
    if found:
        reruns = {key: value for each in turn.passes for key, value in each.reruns.items()}
        found = _without_harmless_arguments(found, reruns)
        found += _found_by_reruns(turn, reruns, {probe.graph_result for probe in found})
    return sorted(found, key=lambda probe: probe.order), declared


def _fill_recorded(turn: Turn, found: list[Probe]) -> None:
    """Gives the probes of a CUDA graph's capture the counts of its worst replay.

    Blame reads the counts of a probe's neighbours, and a replayed probe's neighbours are the probes
    that were recorded during the capture.
    """
    replays = [readings for each in turn.passes for readings in each.replayed] if found else []
    invalid = {probe.reading for probe in found}
    worst = max(replays, key=lambda each: len(invalid.intersection(each.values())), default={})
    for recorded, reading in worst.items():
        recorded.counts = reading.counts


def _without_harmless_arguments(found: list[Probe], reruns: _Reruns) -> list[Probe]:
    """Drops invalid arguments of a compiled function that, by its rerun, did not cause the fault.

    Such a function takes labels as well as the model's inputs, and may mask NaN in either.
    """
    kept = []
    for probe in found:
        call = probe.argument_of
        results = () if call is None else (reruns.get((call, p)) for p in ("forward", "backward"))
        cause = next((c for c in results if isinstance(c, Cause) and not c.is_declared), None)
        if cause is None or cause.doubt or cause.op == "input":
            kept.append(probe)
        elif cause.reads_bad_input:
            is_label = cause.phase == "loss"
            kept.append(replace(probe, phase="loss") if is_label else probe)
    return kept


def _found_by_reruns(turn: Turn, reruns: _Reruns, known: set[GraphResult | None]) -> list[Probe]:
    """Compiled outputs that were not read, as the loss was finite, but that a rerun found bad."""
    found = []
    for probe in (probe for each in turn.passes for probe in each.unread):
        if (result := probe.graph_result) is not None and result not in known:
            cause = reruns.get((result.call, result.label))
            if isinstance(cause, Cause):
                reading = Reading(cause.dtype, cause.counts)
                found.append(replace(probe, reading=reading, cause=cause, doubt=cause.doubt))
    return found


def _add_causes(results: list[Probe], turn: Turn) -> None:
    """Sets each probe's cause. A later rerun may find a cause that an earlier rerun missed."""
    reruns = [each.reruns for each in turn.passes if each.reruns] if results else []
    for probe in results:
        assert probe.graph_result is not None
        call, label, _ = probe.graph_result
        keys = (call, label), (call, "backward" if probe.phase == "backward" else "forward")
        found = [each[key] for key in keys for each in reruns if key in each]
        causes = [each for each in found if isinstance(each, Cause)]
        if not probe.counts.has_no_nan_or_posinf:
            causes = [each for each in causes if not each.explains_only_neginf]
        probe.cause = causes[0] if causes else None
        if probe.cause is None or probe.cause.is_declared:
            probe.doubt = next(
                (each for each in found if isinstance(each, str)), blind_spots.NOT_RERUN
            )
        else:
            probe.doubt = probe.cause.doubt


def _doubt(probe: Probe) -> str | None:
    layer = layer_to_blame(probe) if probe.phase in ("forward", "backward") else None
    if probe.graph_result and probe.cause:
        layer = probe.cause.layer
    return probe.doubt or (layer.doubt if layer else None)


def _has_nan_activation(unexpected: list[Probe]) -> bool:
    return any(probe.kind is ProbeKind.ACTIVATION for probe in unexpected)


def _row(probe: Probe, role: Role, first_order: int) -> Row:
    layer, counts = layer_to_blame(probe), probe.counts
    row: Row = {
        "record": Record.TENSOR,
        "role": role,
        "order": max(0, probe.order - first_order),
        "phase": probe.phase,
        "tensor": probe.label,
        "dtype": probe.reading.dtype,
        "elements": probe.elements,
    }
    cause = None if probe.cause is None or probe.cause.is_declared else probe.cause
    if cause is not None and role is Role.ORIGIN and probe.phase != "input":
        line = {"op": cause.op, "file": cause.file, "line": cause.line}
        is_earlier = cause.phase == "input" and not probe.graph_result
        if is_earlier and probe.phase != "loss":  # a weight, written between turns
            return row | line | _place(layer) | counts._asdict()
        if is_earlier:  # such as a label, which was passed to no module
            layer, row["tensor"] = None, "input"
        else:
            row |= line
            if cause.phase != "optimizer":
                layer, row["tensor"] = cause.layer, f"result of {cause.op}"
        row |= {"phase": cause.phase, "dtype": cause.dtype, "elements": cause.elements}
        counts = cause.counts
    return row | _place(layer) | counts._asdict()


def _place(layer: Layer | None) -> Row:
    if layer is None or layer.name is None:
        return {}
    return {"module": layer.name, "module_type": layer.type, "model": layer.model}


def _totals(turn: Turn, reported: list[Row]) -> list[Row]:
    """Rows for the counts that `reported` lacks. A damage row may repeat the origin's counts."""
    totals: dict[str, Counts] = {}
    for each in turn.passes:
        for phase, counts in each.totals.items():
            totals[phase] = counts.plus(totals.get(phase, Counts()))
    rows = []
    for phase, counts in totals.items():
        counted = [row for row in reported if row["phase"] == phase and row["role"] != Role.DAMAGE]
        rest = {kind: getattr(counts, kind) - sum(row[kind] for row in counted) for kind in KINDS}
        rest = {kind: min(count, MAX_COUNT) for kind, count in rest.items() if count > 0}
        if rest:
            rows.append({"record": Record.TENSOR, "role": Role.COUNTED, "phase": phase} | rest)
    return rows

"""Builds the tensor records of each finished turn.

The daemon decides whether a fault pages. This module only marks the bad turns, and groups
consecutive ones into a fault. Turns in which only buffers are damaged form a separate fault, so
that a daemon that expects NaN in those buffers still learns the origin of the next fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.blame import HealthyBaseline, layer_to_blame
from finitewatch.agent.steps.call_records import CallRecordBuilder
from finitewatch.agent.steps.causes import cause_columns, weight_read_by
from finitewatch.agent.steps.found import take_found
from finitewatch.agent.steps.outline import outline
from finitewatch.agent.steps.probes import Pass, Probe, ProbeKind
from finitewatch.agent.steps.rows import Row, doubt_of, tensor_row, totals_rows
from finitewatch.agent.steps.trends import Trends
from finitewatch.agent.steps.turns import Turn
from finitewatch.protocol.tensor_records import MAX_COUNT, KnownCause, Record, Role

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
        layer_names: Callable[[str], Sequence[str]] = lambda _model: (),
    ) -> None:
        """`layer_names` lists a model's layers in the order in which they run."""
        self._layer_names = layer_names
        self._on_healthy, self._origin_candidates = on_healthy, origin_candidates
        self._baseline = HealthyBaseline()
        self._turn = self._bad_losses = self._skips = self._damaged = 0
        self._buffers: str | None = None
        self._fault: _Fault | None = None
        self._calls = CallRecordBuilder(self._baseline, on_healthy)
        self._never_finite: list[Probe] = []
        self._teachers: set[int | None] | None = None  # the sites of calls that every turn has
        self.trends = Trends()

    @property
    def is_diverged(self) -> bool:
        """Whether the turns that follow will only repeat a fault whose origin is known."""
        return (self._damaged > 0 and self._buffers is None) or self._bad_losses > _TRACED_TURNS

    def records(self, turn: Turn) -> list[Row]:
        had_damage = self._damaged > 0 and self._buffers is None
        for each in turn.passes:
            if each.damaged is not None:
                self._damaged, self._buffers = each.damaged, each.damaged_buffers
            if each.never_finite is not None:
                self._never_finite = each.never_finite
        found, declared = take_found(turn.passes)
        has_new_damage = any(probe.kind is ProbeKind.WEIGHT for probe in found)
        is_training = any(p.has_backward or (p.graph and p.in_training_mode) for p in turn.passes)
        only_calls = turn.is_evaluation or (turn.is_last and not is_training)
        if only_calls and (had_damage or turn.is_serving or not has_new_damage):
            rows = self._call_records(turn, turn.passes, found) + totals_rows(turn.passes, [])
        else:
            rows = self._step_records(turn, found, declared)
        for each in turn.passes:
            each.outputs, each.bad_rows = [], None  # breaks the cycle probe -> tap -> pass
        return rows

    def last_records(self) -> list[Row]:
        """A job that ends on a bad call gets a fault, since it may have died of that call."""
        rows, origin = self._calls.healthy_records(), self._calls.latest
        if origin is None or (self._fault is not None and not self._fault.is_only_buffers):
            return rows
        turn = {
            "turn": self._turn,
            "step": origin["step"],
            "step_source": origin.get("step_source"),
        }
        fault = turn | {"fault_turn": self._turn, "fault_step": origin["step"]}
        return [
            *rows,
            origin | fault | {"calls": int("calls" in origin)},
            {"record": Record.STEP} | fault,
        ]

    def _call_records(self, turn: Turn, passes: Sequence[Pass], found: list[Probe]) -> list[Row]:
        if self.is_diverged and not turn.is_serving:
            return []
        rows = []
        ends = dict(zip(turn.passes, (each.first_order for each in turn.passes[1:]), strict=False))
        for call in (each for each in passes if each.is_call):
            end = ends.get(call, MAX_COUNT)
            own = [p for p in found if call.first_order < p.order <= end and p.phase != "optimizer"]
            when = None if turn.is_serving else {"step": call.step} | _source(turn)
            rows += self._calls.records(call, own, self._never_finite, when)
        return rows

    def _step_records(self, turn: Turn, found: list[Probe], declared: list[Probe]) -> list[Row]:
        has_backward = any(each.has_backward for each in turn.passes)
        has_loss = any(each.has_loss for each in turn.passes)
        kinds = {probe.kind for probe in found}
        graphs = [each for each in turn.passes if each.graph]
        # A loop may skip its backward pass, or run it on a stand-in for a bad loss.
        is_abandoned = bool(graphs) and not any(each.is_reached for each in graphs)
        is_abandoned = is_abandoned and (has_backward or not (has_loss or turn.is_last))
        is_loss_finite = has_loss and not (is_abandoned or kinds & _LOSSES)
        unexpected = self._baseline.unexpected(found, is_loss_finite=is_loss_finite)
        has_bad_weights = self._damaged > 0 and self._buffers is None
        # A skipped update counts even if its invalid gradient was declared: the step is lost.
        gradients = [probe for probe in (*found, *declared) if probe.kind in _GRADIENTS]
        # Clipping to an infinite norm zeroes the gradients, so that update is lost too.
        is_zeroed = any(probe.known_cause is KnownCause.GRADIENT_NORM for probe in found)
        is_skip = (is_zeroed or (bool(gradients) and not turn.was_updated)) and not has_bad_weights
        has_activation = any(probe.kind is ProbeKind.ACTIVATION for probe in unexpected)
        has_bad_loss = bool(kinds & _LOSSES) or (is_abandoned and has_activation)
        self._bad_losses = self._bad_losses + 1 if has_bad_loss else 0
        self._skips = self._skips + 1 if is_skip else 0
        has_new_damage = self._damaged > 0 and ProbeKind.WEIGHT in kinds
        is_severe = has_bad_loss or has_bad_weights or has_new_damage
        has_sent = any(probe.kind is ProbeKind.SENT for probe in unexpected)
        is_cut_short = turn.is_last and not has_loss and bool(unexpected)
        is_step_ok = not (has_bad_loss or has_bad_weights or is_skip or has_sent or is_cut_short)
        is_healthy = is_step_ok and not has_new_damage
        sites = {each.site for each in turn.passes if each.is_call}
        self._teachers = sites if self._teachers is None else self._teachers & sites
        after_bad_call, self._calls.latest, calls = self._calls.latest, None, []
        if is_healthy:
            self._baseline.learn(found)
            self._on_healthy(found)
            passes = [each for each in turn.passes if not self._is_teacher(each, turn)]
            calls = self._call_records(turn, passes, found)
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
                rows.append(tensor_row(probe, role, first_order))
                if role in (Role.ORIGIN, Role.RECEIVED):
                    rows[-1] |= _source(turn) | {"unix_time": turn.passes[0].began_at}
                if role is Role.ORIGIN:
                    harmless = [each for each in found if each not in unexpected]
                    rows[-1] |= cause_columns(probe, harmless, self._never_finite)
                    is_outside = after_bad_call and rows[-1]["phase"] in ("input", "loss")
                    note = blind_spots.AFTER_BAD_CALL if is_outside else None
                    rows[-1]["note"] = doubt_of(probe) or turn.doubt or note
                    rows[-1]["layers"] = self._outline(turn, rows[-1], candidates)
        rows = [row | shared for row in rows] + totals_rows(turn.passes, rows)
        summary = self._summary(turn) | shared
        if is_healthy and has_backward:
            rows += self.trends.add(turn, summary)
        elif self._fault is not None and self._fault.turn == self._turn:
            fault = {name: shared[name] for name in ("fault_turn", "fault_step")}
            rows += [row | fault for row in self.trends.lead_up()]
        self._turn += 1
        return [*calls, *rows, summary]

    def _outline(self, turn: Turn, origin: Row, invalid: list[Probe]) -> str | None:
        callees = (each.callee.model for each in turn.passes if each.callee)
        model = origin.get("model") or next(callees, "")
        phase = "forward" if origin["phase"] == "input" else origin["phase"]
        probes = [probe for probe in invalid if probe.phase == phase]
        given = (probe.subject or () for probe in probes if probe.kind is ProbeKind.ACTIVATION)
        layers = [*map(layer_to_blame, probes), *(call.layer for calls in given for call in calls)]
        bad = [each.name for each in layers if each and each.name and each.model == model]
        return outline(self._layer_names(model), origin.get("module"), bad)

    def _is_teacher(self, call: Pass, turn: Turn) -> bool:
        """Another model that runs in every turn feeds the loss, which may mask its NaN."""
        trained = {each.callee.model for each in turn.passes if each.callee and each.is_reached}
        is_other_model = call.callee is not None and call.callee.model not in trained
        return (is_other_model or call.in_training_mode) and call.site in (self._teachers or ())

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
        if unexpected and fault.turn == self._turn:
            damage = weight_read_by(unexpected[0], self._never_finite) or damage
        if damage is not None and not fault.has_damage:
            fault.has_damage = True
            reported.append((damage, Role.DAMAGE))
        return reported

    def _summary(self, turn: Turn) -> Row:
        row: Row = {
            "record": Record.STEP,
            "step_source": turn.step_source,
            "elements": min(sum(each.elements for each in turn.passes), MAX_COUNT),
            "bad_losses": self._bad_losses,
            "skips": self._skips,
            "damaged": self._damaged,
            **_figures(turn.passes),
            "seconds": turn.seconds,
            "profiled_seconds": turn.profiled_seconds,
        }
        minima = [each.min_headroom for each in turn.passes if each.min_headroom]
        return row | min(minima, key=lambda each: each.headroom)._asdict() if minima else row


def _source(turn: Turn) -> Row:
    return {"step_source": turn.step_source, "optimizer_steps": turn.optimizer_steps}


def _figures(passes: Sequence[Pass]) -> Row:
    """The loss is the mean of what the backward passes were given."""
    figures = {name: value for each in passes for name, value in each.figures.items()}
    losses = [
        each.figures["loss"] * (-1 if each.figures.get("negative loss") else 1)
        for each in passes
        if "loss" in each.figures
    ]
    loss = sum(each / len(losses) for each in losses) if losses else None
    return {"loss": loss} | {name: figures.get(name) for name in ("loss_scale", "gradient_norm")}

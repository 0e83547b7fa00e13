"""Builds the tensor records of a model's calls outside training: validation and serving.

A call is bad if it returns NaN or +Inf. Whatever else it holds is harmless, like the unwritten
slots of a cache, and is never the origin of a later call.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from finitewatch.agent.steps.blame import HealthyBaseline
from finitewatch.agent.steps.causes import cause_columns
from finitewatch.agent.steps.probes import Layer, Pass, Probe
from finitewatch.agent.steps.rows import Row, doubt_of, tensor_row
from finitewatch.protocol.tensor_records import Record, Role

_COUNT_EVERY_SECONDS = 1.0
_MAX_MODELS = 1024


@dataclass(slots=True)
class _Model:
    baseline: HealthyBaseline
    calls: int = 0
    has_worked: bool = False
    # Further outputs that were invalid in the first call, such as a cache that it returns.
    ignored_outputs: set[str] = field(default_factory=set)


class CallRecordBuilder:
    def __init__(
        self, baseline: HealthyBaseline, on_healthy: Callable[[Sequence[Probe]], None]
    ) -> None:
        self._training_baseline, self._on_healthy = baseline, on_healthy
        self._models: dict[Layer | None, _Model] = {}
        self._healthy, self._counted_at = 0, 0.0
        self._bad_callee: Layer | None = None  # of the latest call that made an invalid value
        self.latest: Row | None = None  # the origin of the bad output that the job has last seen

    def records(
        self, call: Pass, found: list[Probe], never_finite: Sequence[Probe], when: Row | None
    ) -> list[Row]:
        """`when` has the step and its source. Without it, the step is the number of the call."""
        model = self._model(call.callee)
        outputs = [p for p in call.outputs if p in found and not p.counts.has_no_nan_or_posinf]
        if not model.calls and outputs and outputs[0] is not call.outputs[0]:
            model.ignored_outputs = {probe.label for probe in outputs}
        outputs = [probe for probe in outputs if probe.label not in model.ignored_outputs]
        model.calls += 1
        unexpected = model.baseline.unexpected(found, is_loss_finite=False) if found else []
        has_raised_on_it = call.has_raised and any(probe.counts.nan for probe in unexpected)
        if not (outputs or has_raised_on_it):
            if call.is_fully_read:
                model.baseline.learn(found)
                self._on_healthy(found)
            model.has_worked = True
            self._healthy, self._bad_callee, self.latest = self._healthy + 1, None, None
            is_due = time.monotonic() - self._counted_at >= _COUNT_EVERY_SECONDS
            return self.healthy_records() if is_due else []
        origin = next((probe for probe in unexpected if not probe.may_be_later), None)
        origin = origin or (outputs or unexpected)[0]
        doubts = [probe.doubt for probe in unexpected if probe.may_be_later and probe.doubt]
        if origin.phase == "input" and self._bad_callee not in (None, call.callee):
            return []  # it was given another model's bad output
        harmless = [probe for probe in found if probe not in unexpected]
        self._bad_callee = call.callee
        self.latest = (
            tensor_row(origin, Role.ORIGIN, call.first_order)
            | cause_columns(origin, harmless, never_finite, has_worked=model.has_worked)
            | {
                "note": doubt_of(origin) or call.doubt or next(iter(doubts), None),
                "unix_time": call.began_at,
            }
            | {"batch_rows": call.bad_rows and call.bad_rows()}
            | (when or {"step": model.calls - 1, "calls": 1})
        )
        return [*self.healthy_records(), self.latest | {"record": Record.CALLS, "calls": 1}]

    def healthy_records(self) -> list[Row]:
        calls, self._healthy, self._counted_at = self._healthy, 0, time.monotonic()
        return [{"record": Record.CALLS, "calls": calls}] if calls else []

    def _model(self, callee: Layer | None) -> _Model:
        if callee not in self._models:
            if len(self._models) >= _MAX_MODELS:
                del self._models[next(iter(self._models))]
            self._models[callee] = _Model(self._training_baseline.sharing_masks())
        return self._models[callee]

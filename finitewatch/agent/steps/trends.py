"""Follows the finite figures of healthy turns: for the early warning, and for a fault's lead-up."""

import math
from collections import deque

from finitewatch.agent.steps.growth import GrowthDetector
from finitewatch.agent.steps.probes import Series
from finitewatch.agent.steps.rows import Row, place_columns
from finitewatch.agent.steps.turns import Turn
from finitewatch.protocol.tensor_records import Record

_LEAD_UP_TURNS = 16
_SURVEY_EVERY = 16
_SPARE_SURVEYS, _SPARE_PER_TURN = 64, 0.02  # further surveys, while a series is suspect
_GRADIENT_NORM = Series(None, "gradient norm")


class Trends:
    def __init__(self) -> None:
        self._detector = GrowthDetector()
        self._lead_up: deque[Row] = deque(maxlen=_LEAD_UP_TURNS)
        self._turns, self._spare = 0, float(_SPARE_SURVEYS)
        self.wants_survey = True  # a turn that also reads the layers that are usually skipped

    def lead_up(self) -> list[Row]:
        return list(self._lead_up)

    def add(self, turn: Turn, summary: Row) -> list[Row]:
        figures = {name: summary.get(name) for name in ("loss", "gradient_norm", "headroom")}
        self._lead_up.append({"record": Record.LEAD_UP, "step": turn.step} | figures)
        magnitudes: dict[Series, float] = {}
        for each in turn.passes:
            magnitudes |= each.magnitudes
        if figures["gradient_norm"]:
            magnitudes[_GRADIENT_NORM] = figures["gradient_norm"]
        loss = math.nan if figures["loss"] is None else figures["loss"]
        growth = self._detector.add(turn.step, magnitudes, loss, turn.learning_rate)
        self._plan_survey()
        if growth is None:
            return []
        row = {"record": Record.GROWTH, "step": turn.step, "since_step": growth.since_step}
        values = {"usual": float(growth.usual), "abs_max": float(growth.abs_max)}
        series = growth.series
        return [row | values | {"tensor": series.label} | place_columns(series.layer)]

    def _plan_survey(self) -> None:
        self._turns += 1
        is_extra = self._detector.has_suspect and self._spare >= 1 and not self._turns % 2
        self._spare = min(self._spare + _SPARE_PER_TURN, _SPARE_SURVEYS) - is_extra
        self.wants_survey = is_extra or not self._turns % _SURVEY_EVERY

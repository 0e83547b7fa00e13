"""Finds a magnitude that is leaving its own past far behind, while it is still finite.

Healthy training makes magnitudes grow too, by 10 times and more, but that growth slows down as the
model learns, or follows the learning rate's warm-up. So a series counts only if it was steady, and
has since either jumped or grown at a rate that is not falling. All values are kept as logarithms.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from finitewatch.agent.steps.probes import Series

_BLOCK_TURNS = 4  # a block keeps its lowest value, so that a single spike counts for nothing
_BLOCKS = 96
_PAST_BLOCKS = 3  # that must be steady
_MAX_SERIES = 16_384
_STEADY = math.log(1.5)
_GROWN = math.log(8)
_GROWN_WHILE_LEARNING = math.log(12)  # if the loss has halved meanwhile
_JUMPED = math.log(50)
_KEPT_RATE = 0.8  # of the mean rate, which the last quarter of the growth must still have
_SUSPECT, _SUSPECT_BLOCKS = math.log(2.5), 8
_SHARE_OF_MOST = 0.45  # a later layer may grow with the square of the layer that causes it
_SMALL_WEIGHT = 0.02  # a weight that starts at 0 is compared with this

_Values = NDArray[np.float64]


class Growth(NamedTuple):
    series: Series
    since_step: int
    usual: float
    abs_max: float


class GrowthDetector:
    def __init__(self) -> None:
        self._rows: dict[Series, int] = {}
        self._forward_order: dict[Series, int] = {}
        self._block: list[Mapping[Series, float]] = []
        self._history: _Values = np.empty((0, 0))  # a row for each series, a column for each block
        self._steps: list[int] = []
        self._losses: list[float] = []
        self._rates: list[float] = []
        self.has_suspect = False  # if so, it is worth reading every layer

    def add(
        self, step: int, magnitudes: Mapping[Series, float], loss: float, learning_rate: float
    ) -> Growth | None:
        self._block.append(magnitudes)
        if len(self._block) < _BLOCK_TURNS:
            return None
        self._close_block()
        for values, value in zip(
            (self._steps, self._losses, self._rates), (step, loss, learning_rate), strict=True
        ):
            values.append(value)  # type: ignore[attr-defined]
            del values[:-_BLOCKS]  # type: ignore[attr-defined]
        return self._detect()

    def _close_block(self) -> None:
        lowest: dict[Series, float] = {}
        for magnitudes in self._block:
            lowest |= {k: v for k, v in magnitudes.items() if 0 < v < lowest.get(k, math.inf)}
        if len(fullest := max(self._block, key=len)) >= len(self._forward_order):
            self._forward_order = {series: index for index, series in enumerate(fullest)}
        self._block = []
        if len(self._rows) > _MAX_SERIES:  # a sweep has made many models
            self._rows, self._forward_order, self._history = {}, {}, self._history[:0]
        rows = [self._rows.setdefault(series, len(self._rows)) for series in lowest]
        known, blocks = self._history.shape
        history = np.full((len(self._rows), blocks + 1), np.nan)
        history[:known, :-1] = self._history
        if blocks:  # a series that was not read keeps its value
            history[:, -1] = history[:, -2]
        floors = [_SMALL_WEIGHT if series.is_weight else 0.0 for series in lowest]
        history[rows, -1] = np.log(np.maximum(list(lowest.values()), floors))
        self._history = history[:, -_BLOCKS:]

    def _detect(self) -> Growth | None:
        history = self._history
        if history.shape[1] < _PAST_BLOCKS + 2:
            return None
        recent = np.fmin.reduce(history[:, -_SUSPECT_BLOCKS:], axis=1)
        self.has_suspect = bool((history[:, -1] - recent >= _SUSPECT).any())
        rows = np.flatnonzero(history[:, -1] - np.fmin.reduce(history, axis=1) >= _GROWN)
        if not rows.size:
            return None
        grown = self._growth_since_each_block(history[rows])
        if not (most := grown.max()):
            return None
        # The latest start that explains the growth is where it began.
        row = int(grown.max(axis=1).argmax())
        start = int(np.flatnonzero(grown[row] >= most - _STEADY / 2)[-1]) + _PAST_BLOCKS
        usual = history[:, start - _PAST_BLOCKS : start].max(axis=1)
        is_grown = history[:, -1] - usual >= _SHARE_OF_MOST * grown[row, start - _PAST_BLOCKS]
        first = self._first([series for series, index in self._rows.items() if is_grown[index]])
        index = self._rows[first]
        return Growth(first, self._steps[start - 1], *np.exp([usual[index], history[index, -1]]))

    def _growth_since_each_block(self, history: _Values) -> _Values:
        """For each series and each block that may have ended its steady past. 0 if none counts."""
        past = sliding_window_view(history[:, :-2], _PAST_BLOCKS, axis=1)
        usual, now = past.max(axis=2), history[:, -1:]
        ends = np.arange(usual.shape[1]) + _PAST_BLOCKS - 1
        lengths, rates, losses = history.shape[1] - 1 - ends, self._rates, np.abs(self._losses)
        # While the learning rate rises in a line, a weight moves with the square of the time.
        warm_up = 2 * np.log(np.maximum(1, rates[-1] / np.maximum(np.take(rates, ends), 1e-30)))
        growth = now - usual - warm_up
        quarter = np.maximum(1, lengths // 4)
        keeps_its_rate = (now - history[:, -1 - quarter]) / quarter >= _KEPT_RATE * growth / lengths
        is_learning = losses[-1] < losses[ends] / 2
        has_grown = keeps_its_rate & (
            growth >= np.where(is_learning, _GROWN_WHILE_LEARNING, _GROWN)
        )
        has_jumped = (lengths == 2) & (history[:, -2:-1] - usual - warm_up >= _JUMPED)
        is_steady = usual - past.min(axis=2) <= _STEADY
        return np.where(is_steady & (has_grown | (has_jumped & (growth >= _JUMPED))), growth, 0.0)

    def _first(self, grown: list[Series]) -> Series:
        """Growth spreads forward, so name the first layer, or the weight that makes it grow."""
        order = self._forward_order
        grown.sort(key=lambda series: (series.layer is None, order.get(series, len(order))))
        first = next((series for series in grown if not series.is_weight), None)
        weights = [series for series in grown if series.is_weight]
        own = (weight for weight in weights if first and weight.layer is first.layer)
        is_unplaced = first is None or first.layer is None or first.layer.is_compiled
        return next(own, None) or (weights[0] if weights and is_unplaced else first) or grown[0]

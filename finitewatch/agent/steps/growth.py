"""Finds a magnitude that is leaving its own past far behind, while it is still finite.

Healthy training also makes magnitudes grow tenfold and more, even exponentially for a while. But
learning lowers the loss, and spreads its growth over many layers. So a series counts only if it was
steady, and its growth begins at its own layer and is not slowing. While the model is learning, the
rate must also be even. Growth too large for learning to explain always counts.

All magnitudes are kept as logarithms.
"""

import math
from collections import deque
from collections.abc import Mapping
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from finitewatch.agent.steps.probes import Series

_BLOCK_TURNS = 4  # a block keeps its lowest value, so that a single spike counts for nothing
_BLOCKS = 96
_PAST_BLOCKS = 7  # that must be steady
_MAX_SERIES = 16_384
_STEADY = math.log(1.5)
_GROWN = math.log(10)
_FAR = math.log(300)
_KEPT_RATE = 0.8  # of the mean rate, which the last third of the growth must still have
_EVEN = 0.18  # how far the rate may vary between the thirds, while the model is learning
_FALLEN = 1.5  # a loss that has fallen by this many times its noise shows learning
_MOVED = math.log(1.08)  # so does the median weight, if it has grown by this much
_INHERITED = 0.15  # the share of a layer's growth that earlier layers may have too
_SUSPECT, _SUSPECT_BLOCKS = math.log(2.5), 8
_SMALL_WEIGHT, _SMALL_BIAS = 0.02, 0.5  # one that starts at 0 is compared with this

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
        self._read_in: dict[Series, int] = {}  # the latest block of each weight
        self._block_numbers = count()
        self._block_loss = 0.0
        self._steps: deque[int] = deque(maxlen=_BLOCKS)
        self._losses: deque[float] = deque(maxlen=_BLOCKS)
        self._rates: deque[float] = deque(maxlen=_BLOCKS)
        self.has_suspect = False  # if so, it is worth reading every layer

    def add(
        self, step: int, magnitudes: Mapping[Series, float], loss: float, learning_rate: float
    ) -> Growth | None:
        self._block.append(magnitudes)
        self._block_loss += loss / _BLOCK_TURNS
        if len(self._block) < _BLOCK_TURNS:
            return None
        self._close_block()
        self._steps.append(step)
        self._losses.append(self._block_loss)
        self._rates.append(learning_rate)
        self._block_loss = 0.0
        return self._detect()

    def _close_block(self) -> None:
        lowest: dict[Series, float] = {}
        for magnitudes in self._block:
            lowest |= {k: v for k, v in magnitudes.items() if 0 < v < lowest.get(k, math.inf)}
        if len(fullest := max(self._block, key=len)) >= len(self._forward_order):
            self._forward_order = {series: index for index, series in enumerate(fullest)}
        self._block = []
        # A frozen weight is read only once. When its training begins, the past no longer applies.
        weights, now = [series for series in lowest if series.is_weight], next(self._block_numbers)
        is_unfrozen = any(now - self._read_in.get(each, now) > _PAST_BLOCKS for each in weights)
        if is_unfrozen or len(self._rows) > _MAX_SERIES:  # or a sweep has made many models
            self._rows, self._forward_order, self._history = {}, {}, self._history[:0]
            self._read_in = {} if len(self._read_in) > _MAX_SERIES // 2 else self._read_in
        self._read_in |= dict.fromkeys(weights, now)
        rows = [self._rows.setdefault(series, len(self._rows)) for series in lowest]
        known, blocks = self._history.shape
        history = np.full((len(self._rows), blocks + 1), np.nan)
        history[:known, :-1] = self._history
        if blocks:  # a series that was not read keeps its value
            history[:, -1] = history[:, -2]
        floors = [
            _SMALL_BIAS if s.label.endswith("bias") else _SMALL_WEIGHT * s.is_weight for s in lowest
        ]
        history[rows, -1] = np.log(np.maximum(list(lowest.values()), floors))
        self._history = history[:, -_BLOCKS:]

    def _detect(self) -> Growth | None:
        history = self._history
        if history.shape[1] < _PAST_BLOCKS + 2:
            return None
        recent = np.fmin.reduce(history[:, -_SUSPECT_BLOCKS:], axis=1)
        self.has_suspect = bool((history[:, -1] - recent >= _SUSPECT).any())
        has_risen = history[:, -1] - np.fmin.reduce(history, axis=1) >= _GROWN
        if not has_risen.any():
            return None
        order = self._forward_order
        series = sorted(self._rows, key=lambda each: (each.layer is None, order.get(each, 0)))
        history = history[[self._rows[each] for each in series]]
        usual, growth, counts = self._judge(history, np.array([each.is_weight for each in series]))
        if not (rows := np.flatnonzero(counts.any(axis=1))).size:
            return None
        # Growth spreads forward, so the first layer is named, or else its weight if that grows.
        first = min(rows, key=lambda row: (series[row].layer is None, series[row].is_weight))
        layer = series[first].layer
        weights = (row for row in rows if series[row].is_weight)
        row = next(
            (w for w in weights if layer and (layer.is_compiled or series[w].layer is layer)), first
        )
        # The latest past that explains nearly all the growth is where it began.
        grown = np.where(counts[row], growth[row], 0)
        start = np.flatnonzero(grown >= grown.max() - _STEADY / 4)[-1]
        since = self._steps[start + _PAST_BLOCKS - 1]
        return Growth(series[row], since, math.exp(usual[row, start]), math.exp(history[row, -1]))

    def _judge(
        self, history: _Values, is_weight: NDArray[np.bool_]
    ) -> tuple[_Values, _Values, NDArray[np.bool_]]:
        """The usual value, the growth since, and whether that counts, for each possible past.

        Each result has a row for each series, in the order of the forward pass.
        """
        past = sliding_window_view(history[:, :-2], _PAST_BLOCKS, axis=1)
        usual, now = past.max(axis=2), history[:, -1:]
        ends = np.arange(usual.shape[1]) + _PAST_BLOCKS - 1
        lengths, rates, risen = history.shape[1] - 1 - ends, self._rates, now - usual
        # While the learning rate rises in a line, a weight moves with the square of the time.
        warm_up = 2 * np.log(np.maximum(1, rates[-1] / np.maximum(np.take(rates, ends), 1e-30)))
        growth = risen - warm_up
        marks = [ends + lengths * third // 3 for third in range(4)]
        with np.errstate(divide="ignore", invalid="ignore"):
            slopes = [(history[:, b] - history[:, a]) / (b - a) for a, b in pairwise(marks)]
            thirds = np.array(slopes) / (risen / lengths)
        is_even = (np.abs(thirds - 1) <= _EVEN).all(axis=0)
        is_learning = self._is_learning(ends, risen[is_weight])
        earlier = np.fmax.accumulate(np.where(is_weight[:, None], 0, risen), axis=0)
        inherited = np.where(is_weight[:, None], 0, np.vstack([0 * ends, earlier[:-1]]))
        begins_here = inherited <= _INHERITED * risen
        has_grown = begins_here & np.where(is_learning, is_even, thirds[-1] >= _KEPT_RATE)
        # Learning raises small magnitudes to about 1, whose logarithm is 0.
        growth = np.where(is_learning, np.minimum(growth, now), growth)
        is_far = growth + np.minimum(0, history[:, -2:-1] - now) >= _FAR
        is_steady = usual - past.min(axis=2) <= _STEADY
        return usual, growth, is_steady & (growth >= _GROWN) & (has_grown | is_far)

    def _is_learning(self, ends: NDArray[np.int64], weights: _Values) -> NDArray[np.bool_]:
        losses = np.array(self._losses)
        means = sliding_window_view(losses, _PAST_BLOCKS).mean(axis=1)
        noise = np.median(np.abs(np.diff(losses)))  # about 2 standard errors of the fall
        has_moved = (weights > _MOVED).sum(axis=0) > len(weights) / 2
        return has_moved | (means[ends - _PAST_BLOCKS + 1] - means[-1] > _FALLEN * noise)  # type: ignore[no-any-return]

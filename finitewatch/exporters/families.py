"""Builds the families of series."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

Rows = Iterable[Sequence[Any]]  # label values, then the sample


def counter(name: str, text: str, labels: list[str], rows: Rows) -> Metric:
    return _fill(CounterMetricFamily(f"finitewatch_{name}", text, labels=labels), rows)


def gauge(name: str, text: str, labels: list[str], rows: Rows) -> Metric:
    return _fill(GaugeMetricFamily(f"finitewatch_{name}", text, labels=labels), rows)


def _fill(family: CounterMetricFamily | GaugeMetricFamily, rows: Rows) -> Metric:
    for *labels, value in rows:
        if value is not None and math.isfinite(value):  # finite values can add up to an infinity
            family.add_metric(labels, value)
    return family

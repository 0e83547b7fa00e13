"""Gauges and counters in Prometheus's text format.

The same bytes as prometheus-client's `generate_latest`, which checks, sorts and escapes the labels
of every sample anew. That takes over twice as long, with the GIL held against the stages.
"""

from collections.abc import Iterable

from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString


class _Quoted(dict[str, str]):
    def __missing__(self, value: str) -> str:
        escaped = _escaped(value).replace('"', '\\"')
        self[value] = quoted = f'"{escaped}"'
        return quoted


def exposition(families: Iterable[Metric]) -> bytes:
    lines, quoted = [], _Quoted()
    for family in families:
        name = f"{family.name}_total" if family.type == "counter" else family.name
        lines += [f"# HELP {name} {_escaped(family.documentation)}", f"# TYPE {name} {family.type}"]
        for sample in family.samples:
            labels = sample.labels
            pairs = ",".join([f"{key}={quoted[labels[key]]}" for key in sorted(labels)])
            series = f"{name}{{{pairs}}}" if pairs else name
            lines.append(f"{series} {floatToGoString(sample.value)}")  # type: ignore[no-untyped-call]
    return "\n".join([*lines, ""]).encode()


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")

"""Turns probes into tensor records."""

from collections.abc import Sequence
from typing import Any

from finitewatch.agent.census.counts import Counts
from finitewatch.agent.steps.blame import layer_to_blame
from finitewatch.agent.steps.probes import Layer, Pass, Probe
from finitewatch.protocol.tensor_records import KINDS, MAX_COUNT, Record, Role

Row = dict[str, Any]


def doubt_of(probe: Probe) -> str | None:
    layer = layer_to_blame(probe) if probe.phase in ("forward", "backward") else None
    if probe.graph_result and probe.cause:
        layer = probe.cause.layer
    return probe.doubt or (layer.doubt if layer else None)


def tensor_row(probe: Probe, role: Role, first_order: int) -> Row:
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
            return row | line | place_columns(layer) | counts._asdict()
        if is_earlier:  # such as a label, which was passed to no module
            layer, row["tensor"] = None, "input"
        else:
            row |= line
            if cause.phase != "optimizer":
                layer, row["tensor"] = cause.layer, f"result of {cause.op}"
        row |= {"phase": cause.phase, "dtype": cause.dtype, "elements": cause.elements}
        counts = cause.counts
    return row | place_columns(layer) | counts._asdict()


def place_columns(layer: Layer | None) -> Row:
    if layer is None or layer.name is None:
        return {}
    return {"module": layer.name, "module_type": layer.type, "model": layer.model}


def totals_rows(passes: Sequence[Pass], reported: list[Row]) -> list[Row]:
    """Rows for the counts that `reported` lacks. A damage row may repeat the origin's counts."""
    totals: dict[str, Counts] = {}
    for each in passes:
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

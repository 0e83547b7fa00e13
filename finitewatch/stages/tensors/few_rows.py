"""Summarizes a batch of tensor records, row by row if it is small.

A rank sends a few steps at a time, and Polars takes milliseconds for even the smallest batch.
Larger batches go to `many_rows.py`, which gives the same result.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import pyarrow as pa

from finitewatch.protocol.tensor_records import (
    FEW_ROWS,
    KINDS,
    Record,
    Role,
    Row,
    known_columns,
    rows_of,
)
from finitewatch.stages.incidents.evidence import Evidence, Fault, Steps
from finitewatch.stages.tensors.many_rows import summarize_many
from finitewatch.stages.tensors.rare_rows import RARE, add_rare_rows
from finitewatch.stages.tensors.summary import (
    HEADROOM,
    MAX_SECONDS,
    NAMED_ROLES,
    TENSOR_INFO,
    Summary,
    pick,
)

_FAULT_COLUMNS = ("fault_turn", "fault_step", "turn", "step")


def summarize(table: pa.Table, expected: Sequence[str] = ()) -> Summary:
    """Values whose names match `expected` are in the counts, but not in the evidence."""
    if table.num_rows > FEW_ROWS:
        return summarize_many(table, expected)
    by_record, by_fault = defaultdict(list), defaultdict(list)
    for row in rows_of(known_columns(table)):
        if row["record"] == Record.OBSERVED or (expected and "damaged_buffers" in row):
            return summarize_many(table, expected)
        by_record[row["record"]].append(row)
        if None not in map(row.get, _FAULT_COLUMNS):
            by_fault[row["fault_turn"]].append(row)
    evidence = Evidence(
        steps=_steps(by_record[Record.STEP]) if by_record[Record.STEP] else None,
        faults=[_fault(turn, by_fault[turn]) for turn in sorted(by_fault)],
        blind_spots=[row["note"] for row in by_record[Record.BLIND_SPOT]],
    )
    if not by_record.keys().isdisjoint(RARE):
        add_rare_rows(evidence, (row for record in RARE for row in by_record[record]))
    # The other rows repeat counts that a row of their turn, or of their call, already has.
    counted = [
        row
        for row in by_record[Record.TENSOR]
        if row.get("role") != Role.DAMAGE and row.get("calls") is None
    ]
    return Summary(evidence, _counts(counted))


def _steps(rows: Sequence[Row]) -> Steps:
    rows = sorted(rows, key=lambda row: row["turn"])
    spans: list[tuple[int, int, int, int]] = []
    for row in rows:
        turn, step = row["turn"], row["step"]
        if spans and turn <= spans[-1][1] + 1:
            first, _, low, high = spans[-1]
            spans[-1] = first, turn, min(low, step), max(high, step)
        else:
            spans.append((turn, turn, step, step))
    last, measured = rows[-1], [row for row in rows if row.get("headroom") is not None]
    least = min(measured, key=lambda row: row["headroom"], default=None)
    return Steps(
        turn=last["turn"],
        step=last["step"],
        source=last.get("step_source") or "inferred",
        loss_scale=last.get("loss_scale"),
        headroom=None if least is None else pick(least, HEADROOM),
        spans=spans,
        skipped=sum(1 for row in rows if row.get("skips")),
        seconds=_seconds(rows, "seconds"),
        profiled_seconds=_seconds(rows, "profiled_seconds"),
    )


def _seconds(rows: Iterable[Row], name: str) -> float:
    return float(sum(min(row.get(name) or 0, MAX_SECONDS) for row in rows))


def _fault(first_turn: int, rows: Sequence[Row]) -> Fault:
    def most(name: str) -> int:
        return max(row.get(name) or 0 for row in rows)

    scales = [row["loss_scale"] for row in rows if row.get("loss_scale") is not None]
    return Fault(
        first_turn=first_turn,
        first_step=min(row["fault_step"] for row in rows),
        last_turn=most("turn"),
        last_step=most("step"),
        bad_losses=most("bad_losses"),
        first_bad_loss_step=min((r["step"] for r in rows if r.get("bad_losses")), default=None),
        skips=most("skips"),
        damaged=most("damaged"),
        least_scale=min(scales, default=None),
        tensors=[pick(row, TENSOR_INFO) for row in rows if row.get("role") in NAMED_ROLES],
    )


def _counts(rows: Sequence[Row]) -> list[tuple[str, str, float]]:
    return [
        (phase, kind, float(count))
        for phase in sorted({row["phase"] for row in rows})
        for kind in KINDS
        if (count := sum(row.get(kind) or 0 for row in rows if row["phase"] == phase))
    ]

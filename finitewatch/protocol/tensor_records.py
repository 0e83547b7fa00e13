"""The columns of a tensor record. docs/reference/protocol.md says what each means."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

Row = Mapping[str, Any]

PHASES = ("input", "forward", "loss", "backward", "optimizer")
KINDS = ("nan", "posinf", "neginf")
MAX_TEXT_CHARS = 1024
MAX_COUNT = 2**48 - 1
FEW_ROWS = 128  # up to this many rows, a Python loop is faster than Arrow or Polars


class Record(StrEnum):
    STEP = "step"
    TENSOR = "tensor"
    OBSERVED = "observed"
    BLIND_SPOT = "blind_spot"
    CALLS = "calls"  # of a model outside training; with a role, one call that returned NaN or +Inf
    LEAD_UP = "lead_up"  # a step shortly before a fault
    GROWTH = "growth"  # a finite magnitude that is far above its own past
    TIMING = "timing"  # how long a rank has lately taken for a unit of its work


class Measure(StrEnum):
    """What a timing record has timed. Neither includes waiting in collectives."""

    STEPS = "steps"
    KERNELS = "kernels"


class Role(StrEnum):
    ORIGIN = "origin"  # the first invalid tensor of a fault on this rank
    RECEIVED = "received"  # the first on this rank, but its values came from another rank
    SPREAD = "spread"
    DAMAGE = "damage"  # a weight or buffer that has turned non-finite
    COUNTED = "counted"  # only adds to the totals


class KnownCause(StrEnum):
    """The values of `cause`: what else the agent knows about an origin."""

    BAD_FROM_START = "bad_from_start"  # it reads a weight that was never finite
    UNTRAINED_WEIGHT = "untrained_weight"  # no optimizer has it, as in a moving average
    CHANGED_GRADIENTS = "changed_gradients"  # finite after the backward pass, but not at the update
    GRADIENT_NORM = "gradient_norm"  # of finite gradients
    UPDATE_WITH_EPS = "update_with_eps"  # by an optimizer that has an eps
    UNWRITTEN_CACHE = "unwritten_cache"  # it reads a tensor that has NaN in healthy calls too
    OVERFLOW = "overflow"


TEXT = (
    *("record", "role", "step_source", "phase", "model", "module", "module_type", "tensor"),
    *("dtype", "op", "file", "note", "damaged_buffers", "capture"),
    *("cause", "parameter", "batch_rows", "measure", "work", "layers"),
)
COUNTS = (
    *("turn", "step", "order", "elements", *KINDS, "line"),
    *("fault_turn", "fault_step", "bad_losses", "skips", "damaged", "only_buffers"),
    *("calls", "optimizer_steps", "since_step", "period"),
)
NUMBERS = (
    *("abs_max", "headroom", "loss_scale", "seconds", "profiled_seconds"),
    *("loss", "gradient_norm", "usual", "unix_time", "work_size"),
)
SIGNED = ("loss",)
TYPES = (
    dict.fromkeys(TEXT, pa.string())
    | dict.fromkeys(COUNTS, pa.int64())
    | dict.fromkeys(NUMBERS, pa.float64())
)
ALLOWED_TEXT = {"phase": PHASES, "step_source": ("inferred", "job")}
REQUIRED = {
    Record.STEP: ("turn", "step"),
    Record.TENSOR: ("phase",),
    Record.OBSERVED: ("phase", "module"),
    Record.BLIND_SPOT: ("note",),
    Record.CALLS: ("calls",),
    Record.GROWTH: ("step", "since_step", "tensor", "abs_max", "usual"),
    Record.TIMING: ("measure", "period", "work", "work_size", "seconds"),
}
_WITHOUT_TURNS = (Record.OBSERVED.value, Record.CALLS.value)


def timing_row(measure: Measure, period: int, work: str, work_size: float, seconds: float) -> Row:
    """Ranks are compared if `period` and `work` are the same, and `work_size` is nearly so."""
    named = {"record": Record.TIMING, "measure": measure, "period": period, "work": work}
    return named | {"work_size": float(work_size), "seconds": seconds}


def to_tensor_table(rows: Sequence[Row]) -> pa.Table:
    """The table has only the columns that some row has a value for."""
    used = {name for row in rows for name, value in row.items() if value is not None}
    columns = {name: [row.get(name) for row in rows] for name in TYPES if name in used}
    for name in used.intersection(TEXT):
        columns[name] = [text and _sendable(text) for text in columns[name]]
    return pa.table({name: pa.array(values, TYPES[name]) for name, values in columns.items()})


def known_columns(table: pa.Table) -> pa.Table:
    """Drops the columns that a later version of the client may have added."""
    names = table.schema.names
    kept = [name for name in names if name in TYPES]
    return table if len(kept) == len(names) else table.select(kept)


def rows_of(table: pa.Table) -> list[Row]:
    """Three times as fast as `to_pylist`, which makes several Python objects for each column."""
    return [row for batch in table.to_batches() for row in batch.to_struct_array().to_pylist()]


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()[:MAX_TEXT_CHARS]


def is_evidence(row: Row) -> bool:
    """Whether the record shows a fault. The client sends such records first and drops them last.

    -Inf alone does not count, or attention masks would fill the room that is reserved for faults.
    """
    return row.get("fault_turn") is not None or (
        row["record"] in _WITHOUT_TURNS and bool(row.get("nan") or row.get("posinf"))
    )


def evidence_rows(table: pa.Table) -> pa.ChunkedArray | None:
    """`is_evidence` for each row of a table, or None if no row is evidence."""
    names = table.column_names
    is_observed = pc.is_in(table["record"], pa.array(_WITHOUT_TURNS))
    found = table["fault_turn"].is_valid() if "fault_turn" in names else pc.and_(is_observed, False)
    for name in {"nan", "posinf"}.intersection(names):
        found = pc.or_(found, pc.and_(is_observed, pc.greater(table[name].fill_null(0), 0)))
    return found if pc.any(found).as_py() else None

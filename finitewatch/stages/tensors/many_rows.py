"""Summarizes a batch of tensor records of any size, with Polars."""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl
import pyarrow as pa

from finitewatch.protocol import tensor_records as wire
from finitewatch.protocol.tensor_records import KINDS, Record, Role
from finitewatch.stages.incidents.evidence import Evidence, Fault, Steps
from finitewatch.stages.incidents.expected import is_expected, without_expected_buffers
from finitewatch.stages.incidents.invalid_rates import InvalidCount, SeriesKind
from finitewatch.stages.tensors.rare_rows import RARE, add_rare_rows
from finitewatch.stages.tensors.summary import (
    HEADROOM,
    MAX_SECONDS,
    NAMED_ROLES,
    PLACE,
    TENSOR_INFO,
    Summary,
    pick,
)

_MAX_ITEMS = 4096  # limits each list in the evidence; a real batch has a handful
_DTYPES = (
    dict.fromkeys(wire.TEXT, pl.String())
    | dict.fromkeys(wire.COUNTS, pl.Int64())
    | dict.fromkeys(wire.NUMBERS, pl.Float64())
)


def summarize_many(table: pa.Table, expected: Sequence[str] = ()) -> Summary:
    """Values whose names match `expected` are in the counts, but not in the evidence."""
    given = [name for name in table.column_names if name in _DTYPES]
    frame = pl.DataFrame(pa.table([table[name] for name in given], names=given)).select(
        (pl.col(name) if name in given else pl.lit(None)).cast(dtype).alias(name)
        for name, dtype in _DTYPES.items()
    )
    parts = frame.partition_by("record", as_dict=True)
    evidence, counts = Evidence(), []
    if (steps := parts.get((Record.STEP.value,))) is not None:
        evidence.steps = _steps(steps.sort("turn", maintain_order=True))
    if frame["fault_turn"].count():
        faulty = frame.drop_nulls(["fault_turn", "fault_step", "turn", "step"])
        evidence.faults = _faults(
            without_expected_buffers(faulty, expected) if expected else faulty
        )
    if (observed := parts.get((Record.OBSERVED.value,))) is not None:
        _add_observed(evidence, observed.with_columns(pl.col(KINDS).fill_null(0)), expected)
    if (notes := parts.get((Record.BLIND_SPOT.value,))) is not None:
        evidence.blind_spots = notes["note"].head(_MAX_ITEMS).to_list()
    for rare in (parts[record,] for record in RARE if (record,) in parts):
        add_rare_rows(evidence, rare.head(_MAX_ITEMS).to_dicts())
    if observed is not None or (Record.TENSOR.value,) in parts:
        counted = frame.filter(pl.col("record").is_in([Record.TENSOR.value, Record.OBSERVED.value]))
        counted = counted.filter(
            pl.col("role").ne_missing(Role.DAMAGE.value), pl.col("calls").is_null()
        )
        sums = counted.group_by("phase").agg(pl.col(KINDS).cast(pl.Float64).sum()).sort("phase")
        counts = [
            (row["phase"], kind, row[kind])
            for row in sums.to_dicts()
            for kind in KINDS
            if row[kind]
        ]
    return Summary(evidence, counts)


def _steps(steps: pl.DataFrame) -> Steps:
    turn, step = pl.col("turn"), pl.col("step")
    spans = steps.group_by((turn.diff() > 1).fill_null(False).cum_sum().alias("span")).agg(
        turn.min().alias("a"), turn.max().alias("b"), step.min().alias("c"), step.max().alias("d")
    )
    last, least = steps.row(-1, named=True), steps["headroom"].arg_min()
    return Steps(
        turn=last["turn"],
        step=last["step"],
        source=last["step_source"] or "inferred",
        loss_scale=last["loss_scale"],
        headroom=None if least is None else pick(steps.row(least, named=True), HEADROOM),
        spans=spans.sort("a").drop("span").tail(_MAX_ITEMS).rows(),
        skipped=int((steps["skips"] > 0).sum()),
        seconds=float(steps["seconds"].clip(0, MAX_SECONDS).sum()),
        profiled_seconds=float(steps["profiled_seconds"].clip(0, MAX_SECONDS).sum()),
    )


def _faults(rows: pl.DataFrame) -> list[Fault]:
    tensors = defaultdict(list)
    for row in rows.filter(pl.col("role").is_in(NAMED_ROLES)).head(_MAX_ITEMS).to_dicts():
        tensors[row["fault_turn"]].append(pick(row, TENSOR_INFO))
    faults = rows.group_by(first_turn="fault_turn").agg(
        pl.col("bad_losses", "skips", "damaged").max().fill_null(0),
        first_step=pl.col("fault_step").min(),
        last_turn=pl.col("turn").max(),
        last_step=pl.col("step").max(),
        first_bad_loss_step=pl.col("step").filter(pl.col("bad_losses") > 0).min(),
        least_scale=pl.col("loss_scale").min(),
    )
    return [
        Fault(**row, tensors=tensors[row["first_turn"]])
        for row in faults.sort("first_turn").head(_MAX_ITEMS).to_dicts()
    ]


def _add_observed(evidence: Evidence, rows: pl.DataFrame, expected: Sequence[str]) -> None:
    name = pl.col("module")
    sizes = rows.group_by(name, maintain_order=True).len().head(_MAX_ITEMS)
    evidence.records = {f"tensor:{module}": size for module, size in sizes.rows()}
    least = (
        rows.drop_nulls("headroom")
        .sort("headroom")
        .unique("module", keep="first", maintain_order=True)
    )
    evidence.observed_headroom = {
        row["module"]: pick(row, HEADROOM) for row in least.head(_MAX_ITEMS).to_dicts()
    }
    kind = (
        pl.when((pl.col("nan") > 0) | (pl.col("posinf") > 0))
        .then(pl.lit(SeriesKind.TENSOR.value))
        .when(pl.col("neginf") > 0)
        .then(pl.lit(SeriesKind.MASK.value))
    )
    firsts = (
        rows.with_columns(kind=kind, before=pl.int_range(pl.len()).over(name))
        .drop_nulls("kind")
        .with_columns(
            pl.col("before").min().over(name, "kind"), records=pl.len().over(name, "kind")
        )
        .sort("step", nulls_last=True, maintain_order=True)
        .unique(["module", "kind"], keep="first", maintain_order=True)
    )
    if expected:
        names = [each for each in firsts["module"] if is_expected(each, expected)]
        firsts = firsts.filter(~name.is_in(names))
    found = [
        InvalidCount(
            SeriesKind(row["kind"]),
            row["module"],
            f"tensor:{row['module']}",
            row["records"],
            row["before"],
            pick(row, (*PLACE, *KINDS, "elements")),
        )
        for row in firsts.head(_MAX_ITEMS).to_dicts()
    ]
    evidence.invalid_counts = {each.key: each for each in found}
    evidence.invalid_records = sum(each.records for each in found)

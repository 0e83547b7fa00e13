"""CSV from Nsight Compute: the raw, details and summary pages, and the user interface's export."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from finitewatch.files.readers.capture import Capture, Machine, ReadContext, to_tables
from finitewatch.files.readers.counter_names import names_problem
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.files import Head
from finitewatch.files.readers.nvidia import layouts, metrics
from finitewatch.files.readers.nvidia.layouts import Launch, Metric, Row
from finitewatch.files.readers.text.numbers import CellError, Notation, are_numbers
from finitewatch.protocol.kernel_records import DISPATCH, KERNEL, TIME_SOURCE
from finitewatch.protocol.limits import MAX_NAME_CHARS
from finitewatch.protocol.source import Ceilings, Variable

_CELLS_PER_FRAME = 1 << 18
_MAX_SUMMARISED_CELLS = 1 << 28
_SM_CLOCK = ("sm__cycles_elapsed.avg.per_second", "gpc__cycles_elapsed.avg.per_second")
_FMA = "sm__sass_thread_inst_executed_op_{}fma_pred_on.sum.peak_sustained"
_TENSOR = "sm__ops_path_tensor_src_{}.sum.peak_sustained"
_PEAKS_PER_CYCLE = {
    "fp64": (_FMA.format("d"), 2),
    "fp32": (_FMA.format("f"), 2),
    "fp16": (_FMA.format("h"), 4),
    "matrix_fp64": (_TENSOR.format("fp64"), 1),
    "matrix_tf32": (_TENSOR.format("tf32_dst_fp32_sparsity_off"), 1),
    "matrix_fp16": (_TENSOR.format("fp16_sparsity_off"), 1),
    "matrix_bf16": (_TENSOR.format("bf16_dst_fp32_sparsity_off"), 1),
    "matrix_fp8": (_TENSOR.format("fp8_sparsity_off"), 1),
}


def recognises(head: Head) -> bool:
    if re.search(r'^"?==(PROF|ERROR|WARNING)== ', head.text, re.MULTILINE):
        return True
    header = head.header(*layouts.KERNEL_COLUMNS)
    return header is not None and (layouts.is_table(header) or head.header("ID") is not None)


def read(path: Path, context: ReadContext) -> Capture:
    launches, known, cells = _collect(layouts.rows_of(path, context))
    if not launches:
        raise ReadError(f"{path}:1: there is a header but no launch under it")
    for launch in launches:
        if not launch.kernel:
            raise ReadError(f"{path}:{launch.line}: the kernel has no name")
    counters = _counters(path, len(launches), known, _numbers(path, known, cells, context))
    if not counters:
        raise ReadError(f"{path}:{launches[0].line}: there is no metric; is the file cut short?")
    ids = [int(digits) if (digits := _digits(launch.id)) else None for launch in launches]
    records = pl.DataFrame(
        {KERNEL: [launch.kernel for launch in launches], DISPATCH: ids},
        schema_overrides={DISPATCH: pl.Int64},
    ).with_columns(*counters, pl.lit("device").alias(TIME_SOURCE))
    machine = _machine(launches[0], records)
    if any(len({each.facts.get(key) for each in launches} - {None}) > 1 for key in ("cc", "model")):
        context.remark(f"{path} has launches on different GPUs, so it names none and has no roof")
        machine = Machine()
    if not launches[0].id:
        records = _expand_summary(path, records.drop(DISPATCH), launches, context)
    return Capture(machine, to_tables([records]))


def _digits(text: str) -> str:
    return re.sub(r"[^0-9]", "", text)[:18]


def _collect(rows: Iterable[Row]) -> tuple[list[Launch], list[Metric], pl.DataFrame]:
    launches: dict[Launch, int] = {}
    known: dict[Metric, int] = {}
    schema = {"line": pl.Int64, "launch": pl.Int32, "metric": pl.Int32, "text": pl.String}
    frames: list[pl.DataFrame] = []
    lists: list[list[object]] = [[] for _ in schema]
    for row in rows:
        lists[0] += [row.line] * len(row.cells)
        lists[1] += [launches.setdefault(row.launch, len(launches))] * len(row.cells)
        lists[2] += [known.setdefault(metric, len(known)) for metric in row.metrics]
        lists[3] += row.cells
        if len(lists[0]) >= _CELLS_PER_FRAME:
            frames.append(pl.DataFrame(lists, schema, orient="col"))
            lists = [[] for _ in schema]
    frames.append(pl.DataFrame(dict(zip(schema, lists, strict=True)), schema))
    return list(launches), list(known), pl.concat(frames)


def _numbers(
    path: Path, known: list[Metric], cells: pl.DataFrame, context: ReadContext
) -> pl.DataFrame:
    """Cells of words, such as a cache's configuration, are left out."""
    cells = cells.with_columns(
        pl.col("text")
        .str.replace(r"\s*(\{\d+\}|(^|\s)\(.*\))$", "")  # the count or the values of the instances
        # A raw page prints scaled values with six digits and a point, in every locale.
        .str.replace(r"^(-?\d+\.\d{6})$", "${1}e0")
    )
    has_unit = pl.Series([bool(metric.unit) for metric in known], dtype=pl.Boolean)
    is_number = are_numbers(cells["text"])
    unavailable = (cells["text"].str.to_lowercase() == "n/a").sum()
    if unavailable:
        context.remark(f"{path}: {unavailable} cells read n/a, and count as absent")
    is_kept = is_number.fill_null(cells["text"] != "") | has_unit.gather(cells["metric"])
    cells = cells.filter(is_kept & (cells["text"].str.to_lowercase() != "no data"))
    try:
        plain = Notation(context.decimal).plain(cells["text"])
    except CellError as error:
        line, _, metric, _ = cells.row(error.row)
        raise ReadError(f"{path}:{line}: metric {known[metric].name}: {error}") from None
    for index, metric in enumerate(known):
        if metric.name == metrics.DURATION and metric.unit and not metrics.is_time(metric.unit):
            line = cells.filter(pl.col("metric") == index)["line"].min()
            raise ReadError(f"{path}:{line!s}: {metric.unit!r:.40} is no unit of time")
    scales = pl.Series([metrics.to_base(metric.unit) for metric in known], dtype=pl.Float64)
    return cells.with_columns(value=plain.cast(pl.Float64) * scales.gather(cells["metric"]))


def _counters(path: Path, size: int, known: list[Metric], cells: pl.DataFrame) -> list[pl.Series]:
    """A metric that several sections print counts once, where it came first."""
    used = cells["metric"].unique(maintain_order=True)
    names = {name: row for row, name in enumerate(dict.fromkeys(known[i].name for i in used))}
    if problem := names_problem(names):
        raise ReadError(f"{path}:1: {problem}")
    rows = np.array([names.get(metric.name, -1) for metric in known], dtype=int)
    given = cells.drop_nulls("value").reverse()
    where = rows[given["metric"].to_numpy()], given["launch"].to_numpy()
    values, absent = np.zeros((len(names), size)), np.ones((len(names), size), dtype=bool)
    values[where], absent[where] = given["value"].to_numpy(), False
    return [pl.Series(name, pa.array(values[i], mask=absent[i])) for name, i in names.items()]


def _expand_summary(
    path: Path, records: pl.DataFrame, launches: list[Launch], context: ReadContext
) -> pl.DataFrame:
    counts = [int(_digits(launch.invocations) or 1) for launch in launches]
    if sum(counts) * records.width > _MAX_SUMMARISED_CELLS:
        raise ReadError(
            f"{path}:1: the summary stands for {sum(counts)} launches, too many to read"
        )
    context.remark(f"{path} is a summary, so each launch has its kernel's averages")
    return records[np.repeat(np.arange(len(launches)), counts)]


def _machine(launch: Launch, records: pl.DataFrame) -> Machine:
    variables: dict[str, Variable] = {}
    major, minor = (
        _highest(records, f"device__attribute_compute_capability_{part}")
        for part in ("major", "minor")
    )
    if re.fullmatch(r"\d{1,2}[.,]\d", launch.facts.get("cc", "")):
        variables["gpu_arch"] = f"sm_{_digits(launch.facts['cc'])}"
    elif major:
        variables["gpu_arch"] = f"sm_{major:.0f}{minor:.0f}"
    model = launch.facts.get("model", "")[:MAX_NAME_CHARS] or None
    return Machine(gpu_model=model, variables=variables, ceilings=_ceilings(records))


def _highest(records: pl.DataFrame, *names: str) -> float:
    """The maximum of the first of these metrics that has a finite value, or 0."""
    found = (records[name].filter(records[name].is_finite()) for name in names if name in records)
    return next((float(values.to_numpy().max()) for values in found if values.len()), 0.0)


def _ceilings(records: pl.DataFrame) -> Ceilings | None:
    """Uses ncu's own peaks, because ncu holds the clocks below their boost while it profiles."""
    clock = _highest(records, *_SM_CLOCK)
    compute = {
        precision: rate
        for precision, (name, flops) in _PEAKS_PER_CYCLE.items()
        if 1 <= (rate := flops * _highest(records, name) * clock) <= 1e30
    }
    dram = _highest(records, "dram__bytes.sum.peak_sustained")
    dram *= _highest(records, "dram__cycles_elapsed.avg.per_second")
    if not (compute and 1 <= dram <= 1e30):
        return None
    return Ceilings({"dram": dram}, compute, "ncu's peaks at the clocks of the capture")

"""CSV from Nsight Compute: the raw, details and summary pages, and the user interface's export."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from finitewatch.files.readers.by_dispatch import ByDispatch, distinct_rows
from finitewatch.files.readers.capture import Capture, Machine, ReadContext, to_tables
from finitewatch.files.readers.counter_names import names_problem
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.files import Head
from finitewatch.files.readers.nvidia import layouts
from finitewatch.files.readers.nvidia.cells import Cells
from finitewatch.files.readers.nvidia.layouts import Facts, Metric
from finitewatch.protocol.kernel_records import DISPATCH, KERNEL, TIME_SOURCE
from finitewatch.protocol.limits import MAX_NAME_CHARS
from finitewatch.protocol.source import Ceilings, Variable

_INVOCATIONS = "_invocations"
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
    if header is None:
        return False
    if not layouts.is_table(header):
        return head.header("ID") is not None
    has_metrics = header.find("Metric Name", "Process ID") is not None
    return has_metrics or any("__" in cell for cell in header.cells)


def read(path: Path, context: ReadContext) -> Capture:
    cells, dispatches, peaks = Cells(path, context), ByDispatch(), []
    for frame in cells.frames():
        dispatches.add(frame)
        peaks.append(
            frame.filter(pl.col("value").is_finite()).group_by("metric").agg(pl.max("value"))
        )
    if not peaks:
        raise ReadError(f"{path}:1: there is a header but no launch under it")
    known = list(cells.metrics)
    names = list(dict.fromkeys(known[index].name for index in cells.first_lines))
    if not names:
        raise ReadError(f"{path}:{frame['line'][0]}: there is no metric; is the file cut short?")
    if problem := names_problem(names):
        raise ReadError(f"{path}:1: {problem}")
    scales, highest = cells.scales(), dict[str, float]()
    for index, value in pl.concat(peaks).rows():
        name, value = known[index].name, value * scales[index]
        highest[name] = max(value, highest.get(name, value))
    machine = _machine(cells.facts, highest)
    if any(len(values) > 1 for values in cells.facts.values()):
        context.remark(f"{path} has launches on different GPUs, so it names none and has no roof")
        machine = Machine()
    if _has_passes(known):
        context.remark(
            f"{path} joins runs with different metrics. Each kernel's means are combined, and each "
            "run's launches are counted, so totals are too high if they are passes of one program"
        )
    frames = (_records(pl.concat(each), known, names, scales) for each in dispatches.ranges())
    return Capture(machine, to_tables(_with_summaries_expanded(path, frames, context)))


def _has_passes(known: list[Metric]) -> bool:
    by_run: dict[int, set[str]] = defaultdict(set)
    for metric in known:
        by_run[metric.run].add(metric.name)
    return len(set(map(frozenset, by_run.values()))) > 1


def _records(
    cells: pl.DataFrame, known: list[Metric], names: list[str], scales: pl.Series
) -> pl.DataFrame:
    """A metric that several sections print counts once, where it came first."""
    firsts, launch = distinct_rows(cells.select("launch", _run_in_file(cells, known)))
    numbers = {name: number for number, name in enumerate(names)}
    rows = np.array([numbers.get(metric.name, -1) for metric in known], dtype=int)
    given = np.flatnonzero(cells["value"].is_not_null().to_numpy())[::-1]
    metric = cells["metric"].gather(given).to_numpy()
    where, shape = (rows[metric], launch[given]), (len(names), len(firsts))
    values, absent = np.zeros(shape), np.ones(shape, dtype=bool)
    values[where] = cells["value"].gather(given).to_numpy() * scales.to_numpy()[metric]
    absent[where] = False
    counters = [pl.Series(name, pa.array(values[i], mask=absent[i])) for name, i in numbers.items()]
    described = cells.select(KERNEL, DISPATCH, pl.col("count").alias(_INVOCATIONS))[firsts]
    return described.cast({KERNEL: pl.String}).with_columns(
        *counters, pl.lit("device").alias(TIME_SOURCE)
    )


def _run_in_file(cells: pl.DataFrame, known: list[Metric]) -> pl.Series:
    """Runs that were joined without their headers repeat a launch's id, and its first metric."""
    numbers: dict[object, int] = {}
    places = pl.Series(
        [numbers.setdefault(each.place, len(numbers)) for each in known], dtype=pl.Int32
    )
    cells = cells.select("launch", place=places.gather(cells["metric"]))
    place, same = pl.col("place"), ["launch", "place"]
    if not cells.drop_nulls().is_duplicated().any():
        return pl.zeros(cells.height, pl.Int64, eager=True).alias("run")
    runs = (place == place.drop_nulls().first()).sum().over("launch").cast(pl.Int64)
    earlier = pl.int_range(pl.len()).over(same)
    return cells.select(run=earlier * runs // pl.len().over(same)).to_series()


def _with_summaries_expanded(
    path: Path, frames: Iterable[pl.DataFrame], context: ReadContext
) -> Iterator[pl.DataFrame]:
    for records in frames:
        counts, records = records[_INVOCATIONS].fill_null(1), records.drop(_INVOCATIONS)
        if records[DISPATCH][0] is not None:
            yield records
            continue
        if (launches := int(counts.cast(pl.Float64).sum())) * records.width > _MAX_SUMMARISED_CELLS:
            raise ReadError(
                f"{path}:1: the summary stands for {launches} launches, too many to read"
            )
        context.remark(f"{path} is a summary, so each launch has its kernel's averages")
        yield records.drop(DISPATCH)[np.repeat(np.arange(records.height), counts.to_numpy())]


def _machine(facts: Facts, highest: Mapping[str, float]) -> Machine:
    variables: dict[str, Variable] = {}
    major, minor = (
        _highest(highest, f"device__attribute_compute_capability_{part}")
        for part in ("major", "minor")
    )
    capability, model = (next(iter(facts[name]), "") for name in ("cc", "model"))
    if re.fullmatch(r"\d{1,2}[.,]\d", capability):
        variables["gpu_arch"] = f"sm_{capability[:-2]}{capability[-1]}"
    elif major:
        variables["gpu_arch"] = f"sm_{major:.0f}{minor:.0f}"
    return Machine(
        gpu_model=model[:MAX_NAME_CHARS] or None, variables=variables, ceilings=_ceilings(highest)
    )


def _highest(highest: Mapping[str, float], *names: str) -> float:
    """The maximum of the first of these metrics that has a finite value, or 0."""
    return next((highest[name] for name in names if name in highest), 0.0)


def _ceilings(highest: Mapping[str, float]) -> Ceilings | None:
    """Uses ncu's own peaks, because ncu holds the clocks below their boost while it profiles."""
    clock = _highest(highest, *_SM_CLOCK)
    compute = {
        precision: rate
        for precision, (name, flops) in _PEAKS_PER_CYCLE.items()
        if 1 <= (rate := flops * _highest(highest, name) * clock) <= 1e30
    }
    dram = _highest(highest, "dram__bytes.sum.peak_sustained")
    dram *= _highest(highest, "dram__cycles_elapsed.avg.per_second")
    if not (compute and 1 <= dram <= 1e30):
        return None
    return Ceilings({"dram": dram}, compute, "ncu's peaks at the clocks of the capture")

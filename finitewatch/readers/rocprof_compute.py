"""A rocprof-compute workload folder: a wide pmc_perf.csv, with sysinfo.csv and roofline.csv."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.readers.capture import Capture, Machine
from finitewatch.readers.csv_file import Chunk, CsvFile
from finitewatch.readers.decimal import Decimal
from finitewatch.readers.errors import ReadError
from finitewatch.readers.numbers import holds_only_words
from finitewatch.wire import columns
from finitewatch.wire.limits import MAX_NAME_CHARS
from finitewatch.wire.source import Ceilings, Variable

_KERNEL, _START, _END = "Kernel_Name", "Start_Timestamp", "End_Timestamp"

# Columns that are no counters. Joining the passes can leave copies with a numbered suffix.
_BOOKKEEPING = re.compile(
    r"(kernel_name|obj|sig|fbar|pid|tid|guid|queue[-_](id|index)|correlation_id|dispatchns"
    r"|completens|unnamed: \d+)(_\d+)?|",
    re.IGNORECASE,
)
_OF_DISPATCH = {
    name.lower(): name
    for name in (
        *(_START, _END, "Dispatch_ID", "GPU_ID", "Grid_Size", "Workgroup_Size", "SGPR"),
        *("LDS_Per_Workgroup", "Scratch_Per_Workitem", "Arch_VGPR", "Accum_VGPR"),
    )
}
_HARDWARE_BLOCK = re.compile(r"(sq|sqc|tcc|tcp|ta|td|spi|cpc|cpf|grbm)_.*", re.IGNORECASE)

# sysinfo.csv also holds the job's command line, so only these leave the file.
_FACTS = (
    "se_per_gpu",
    "pipes_per_gpu",
    "cu_per_gpu",
    "simd_per_cu",
    "sqc_per_gpu",
    "lds_banks_per_cu",
    "max_waves_per_cu",
    "wave_size",
    "num_xcd",
    "total_l2_chan",
    "num_hbm_channels",
    "max_sclk",
    "max_mclk",
    "cur_sclk",
    "cur_mclk",
)
_BANDWIDTHS = {"dram": "HBMBw", "l2": "L2Bw", "l1": "L1Bw", "lds": "LDSBw"}
_PEAKS = {f"fp{bits}": f"FP{bits}Flops" for bits in (64, 32, 16)} | {
    f"matrix_{name}": f"MFMA{name.upper().replace('FP', 'F')}Flops"
    for name in ("fp64", "fp32", "fp16", "bf16", "fp8", "fp6", "fp4")
}
_GIGA = 1e9


def open_workload(path: Path, decimal: Decimal | None = None) -> Capture:
    """`path` is the folder, or the pmc_perf.csv in it."""
    if not path.exists():
        raise ReadError(f"{path}: no such file or folder")
    counters = _counter_file(path) if path.is_dir() else path
    file = CsvFile(counters, _KERNEL, decimal)
    if file.find("Counter_Name") is not None:
        raise ReadError(
            f"{counters}:{file.header_line}: this file has a row per counter; only the wide form, "
            "with a row per dispatch, can be read"
        )
    sysinfo, roofline = counters.with_name("sysinfo.csv"), counters.with_name("roofline.csv")
    names = _counter_names(file)
    remarks = [
        f"{counters}: column {names.pop(index)} holds text, and is left out"
        for index in _remark_columns(file, names)
    ]
    if file.find(_START) is None or file.find(_END) is None:
        remarks.append(f"{counters} has no {_START} and {_END}, so its kernels have no durations")
    if not sysinfo.exists():
        remarks.append(f"there is no {sysinfo}, so the GPU's architecture is not checked")
    return Capture(
        counters.resolve().parent.name or "capture",
        _machine(sysinfo, decimal) if sysinfo.exists() else Machine(),
        _ceilings(roofline, decimal) if roofline.exists() else None,
        partial(_tables, file, names),
        tuple(remarks),
    )


def _counter_file(folder: Path) -> Path:
    if (folder / "pmc_perf.csv").exists():
        return folder / "pmc_perf.csv"
    below = sorted(str(found.parent) for found in folder.glob("*/pmc_perf.csv"))
    hint = f"; did you mean {below[0]}?" if below else ""
    raise ReadError(f"{folder}: no pmc_perf.csv, so this is no rocprof-compute workload{hint}")


def _counter_names(file: CsvFile) -> dict[int, str]:
    """Formulas spell counters as the profiler does: in capitals, but for a closing `_sum`."""
    names = {}
    for index, name in enumerate(file.header):
        if _HARDWARE_BLOCK.fullmatch(name):
            name = re.sub("_SUM$", "_sum", name.upper())
        if not _BOOKKEEPING.fullmatch(name):
            names[index] = _OF_DISPATCH.get(name.lower(), name)
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise ReadError(f"{file.path}:{file.header_line}: there are {count} columns {name}")
        if columns.is_reserved(name) or name in columns.TEXT_COLUMNS:
            raise ReadError(f"{file.path}:{file.header_line}: a counter cannot be named {name}")
    return names


def _remark_columns(file: CsvFile, names: dict[int, str]) -> list[int]:
    """Columns that someone has added, and that hold words but not one number."""
    known = _OF_DISPATCH.values()
    added = [i for i, n in names.items() if n not in known and not _HARDWARE_BLOCK.fullmatch(n)]
    chunk = next(file.chunks(), None) if added else None
    return [index for index in added if chunk and holds_only_words(chunk.columns[index])]


def _tables(file: CsvFile, counters: dict[int, str]) -> Iterator[pa.Table]:
    kernel = file.find(_KERNEL) or 0
    is_empty = True
    for chunk in file.chunks():
        is_empty = False
        kernels = [name.strip() for name in chunk.columns[kernel]]
        if "" in kernels:
            raise file.fault(chunk, kernels.index(""), kernel, "the kernel has no name")
        table = {name: file.numbers(chunk, index) for index, name in counters.items()}
        if _START in table and _END in table:
            table[columns.DURATION] = _difference(table[_END], table[_START])
            table[columns.TIME_SOURCE] = pa.repeat("device", len(kernels))
        yield pa.table({columns.KERNEL: kernels} | table)
    if is_empty:
        raise ReadError(f"{file.path}:{file.header_line}: there is a header but no dispatch")


def _difference(end: pa.Array, start: pa.Array) -> pa.Array:
    if pa.types.is_integer(end.type) and pa.types.is_integer(start.type):
        # Timestamps pass 2**53, so subtract before casting to float. Wrapping keeps it exact.
        return pc.subtract(end.cast(pa.int64(), safe=False), start.cast(pa.int64(), safe=False))
    return pc.subtract(end.cast(pa.float64(), safe=False), start.cast(pa.float64(), safe=False))


def _first_row(file: CsvFile) -> Chunk:
    """The first that holds a number, which a row of units under the header does not."""
    for chunk in file.chunks():
        for line, *cells in zip(chunk.lines, *chunk.columns, strict=True):
            if any(re.fullmatch(r"[\d.,]+|gfx\w+", cell.strip(), re.IGNORECASE) for cell in cells):
                return Chunk([line], [[cell] for cell in cells])
    raise ReadError(f"{file.path}:{file.header_line}: there is a header but no row of values")


def _numbers(file: CsvFile, chunk: Chunk, names: dict[str, str]) -> dict[str, int | float]:
    """The profiler writes 0 or nothing for a fact or a peak that it could not find."""
    found = {}
    for key, name in names.items():
        column = file.find(name)
        value = None if column is None else file.number(chunk, 0, column)
        if value is not None and math.isfinite(value) and value > 0:
            found[key] = value
    return found


def _text(file: CsvFile, chunk: Chunk, name: str) -> str | None:
    column = file.find(name)
    return None if column is None else chunk.columns[column][0].strip()[:MAX_NAME_CHARS] or None


def _machine(path: Path, decimal: Decimal | None) -> Machine:
    file = CsvFile(path, "gpu_arch", decimal)
    row = _first_row(file)
    variables: dict[str, Variable] = {**_numbers(file, row, {name: name for name in _FACTS})}
    if architecture := _text(file, row, "gpu_arch"):
        variables["gpu_arch"] = architecture.lower()
    return Machine(_text(file, row, "hostname"), _text(file, row, "gpu_model"), variables)


def _ceilings(path: Path, decimal: Decimal | None) -> Ceilings | None:
    """The first device's. A dispatch's GPU_ID counts CPUs too, and does not index this file."""
    file = CsvFile(path, "HBMBw", decimal)
    row = _first_row(file)
    bandwidth, compute = (
        {key: value * _GIGA for key, value in _numbers(file, row, names).items()}
        for names in (_BANDWIDTHS, _PEAKS)
    )
    origin = f"{path.name}, device {_text(file, row, 'device') or 0}"
    return Ceilings(bandwidth, compute, origin) if bandwidth or compute else None

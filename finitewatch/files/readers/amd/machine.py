"""Facts about the GPU, from the small files that lie beside the counters.

Those files also hold the job's command line, so only the facts listed here are read.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from finitewatch.files.readers.capture import Machine, ReadContext
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.files import find_sibling
from finitewatch.files.readers.text.csv_file import Chunk, CsvFile
from finitewatch.protocol.limits import MAX_NAME_CHARS
from finitewatch.protocol.source import PARTITION, Ceilings, Variable

# Each fact's other spellings in sysinfo.csv, and then its column in agent_info.csv.
FACTS = {
    "se_per_gpu": ("numSE", "Num_Shader_Banks"),
    "cu_per_gpu": ("numCU", "Cu_Count"),
    "simd_per_cu": ("numSIMD",),
    "sqc_per_gpu": ("numSQC",),
    "pipes_per_gpu": ("numPipes",),
    "lds_banks_per_cu": ("LDSBanks",),
    "max_waves_per_cu": ("maxWavesPerCU",),
    "wave_size": ("waveSize", "Wave_Front_Size"),
    "num_xcd": ("Num_Xcc",),
    "total_l2_chan": ("totalL2Banks", "L2Banks"),
    "num_hbm_channels": ("num_memory_channels",),
    "max_sclk": ("sclk", "Max_Engine_Clk_Fcompute"),
    "max_mclk": ("mclk",),
    "cur_sclk": (),
    "cur_mclk": (),
    "gpu_chip_id": ("chip_id", "Device_Id"),
    "l2_banks": (),
    "sa_per_se": (),
    "num_gl1c": (),
}
ROOFLINE_DEVICE = "roofline_device"

_BANDWIDTHS = {"dram": "HBMBw", "l2": "L2Bw", "l1": "L1Bw", "lds": "LDSBw"}
_PEAKS = {f"fp{bits}": f"FP{bits}Flops" for bits in (64, 32, 16)} | {
    f"matrix_{name}": f"MFMA{name.upper().replace('FP', 'F')}Flops"
    for name in ("fp64", "fp32", "fp16", "bf16", "fp8", "fp6", "fp4")
}
_ROOFS = (
    *_BANDWIDTHS.values(),
    *_PEAKS.values(),
    *("MALLBw", "BF16Flops", "MFMAF6F4Flops", "MFMA_FLOPs_F6F4"),
    *("MFMAI8Ops", "I8Ops", "I32Ops", "I64Ops"),
)
_PARTITIONED = ("DPX", "TPX", "QPX", "CPX")
_GIGA = 1e9
_MAX_CUS_PER_XCD = 40  # of the GPUs that have XCDs


def machine_beside(path: Path, context: ReadContext, known: Machine | None = None) -> Machine:
    """The facts in sysinfo.csv and roofline.csv, which override those already `known`."""
    machine = known or Machine()
    if sysinfo := find_sibling(path, "sysinfo.csv"):
        file = CsvFile(sysinfo, ("gpu_arch", "gpu_soc"), context)
        found = _machine_in_row(file, *_rows(file)[0], ("gpu_model", "name"))
        machine = Machine(
            found.node, found.gpu_model or machine.gpu_model, machine.variables | found.variables
        )
        _remark_on_bad_facts(sysinfo, machine.variables | dict(context.facts), context)
    if roofline := find_sibling(path, "roofline.csv"):
        machine = _with_roof(machine, CsvFile(roofline, ("HBMBw",), context), context)
    return machine


def agents(path: Path, context: ReadContext) -> dict[str, tuple[int, Machine]]:
    """Each GPU's index and facts, under each name that a dispatch may call it by."""
    file = CsvFile(path, ("Agent_Type",), context)
    gpus = [row for row in _rows(file) if (_text(file, *row, "Agent_Type") or "").upper() == "GPU"]
    found = {}
    for index, row in enumerate(gpus):
        node, logical = (_text(file, *row, name) for name in ("Node_Id", "Logical_Node_Id"))
        machine = _machine_in_row(file, *row, ("Product_Name",), architecture="Name")
        for name in (f"{node}", f"agent {logical or node}", f"gpu {index}"):
            found[name] = index, machine
    return found


def _machine_in_row(
    file: CsvFile, chunk: Chunk, row: int, models: tuple[str, ...], architecture: str | None = None
) -> Machine:
    spellings = {fact: (fact, *others) for fact, others in FACTS.items()}
    variables: dict[str, Variable] = {**_numbers(file, chunk, row, spellings)}
    if name := _text(file, chunk, row, architecture or file.header.cells[file.key]):
        variables["gpu_arch"] = name.lower()
    if (mode := (_text(file, chunk, row, PARTITION) or "").upper()) in _PARTITIONED:
        variables[PARTITION] = mode
    node = _text(file, chunk, row, "hostname", "host_name")
    return Machine(node, _text(file, chunk, row, *models), variables)


def _remark_on_bad_facts(path: Path, facts: Mapping[str, Variable], context: ReadContext) -> None:
    """Corrects nothing: the panels use the facts as given, as the profiler's own report does."""
    for name in FACTS:
        if facts.get(name) == 0 and not name.startswith("cur_"):
            context.remark(f"{path} says that {name} is 0; pass --set {name}=VALUE")
    cus, xcds = facts.get("cu_per_gpu"), facts.get("num_xcd")
    has_xcds = str(facts.get("gpu_arch")).startswith(("gfx94", "gfx95"))
    if has_xcds and isinstance(cus, int) and xcds == 1 and cus > _MAX_CUS_PER_XCD:
        context.remark(
            f"{path} puts {cus} CUs on one XCD, which cannot be; "
            "pass --set num_xcd=VALUE and --set total_l2_chan=VALUE"
        )


def _with_roof(machine: Machine, file: CsvFile, context: ReadContext) -> Machine:
    """The user chooses the row. A dispatch's GPU_ID counts CPUs too, so it cannot."""
    rows = {_text(file, *row, "device") or str(index): row for index, row in enumerate(_rows(file))}
    device = str(context.facts.get(ROOFLINE_DEVICE, next(iter(rows))))
    if device not in rows:
        raise file.header_error(f"there is no device {device}, only {', '.join(rows)}")
    roofs = _numbers(file, *rows[device], {name: (name,) for name in _ROOFS})
    bandwidth, compute = (
        # The profiler writes 0 for what it could not measure.
        {key: roofs[name] * _GIGA for key, name in names.items() if roofs.get(name, 0) > 0}
        for names in (_BANDWIDTHS, _PEAKS)
    )
    ceilings = Ceilings(bandwidth, compute, f"{file.path.name}, device {device}")
    return replace(
        machine,
        variables=machine.variables | {f"{n}_empirical_peak": roof for n, roof in roofs.items()},
        ceilings=ceilings if bandwidth or compute else None,
    )


def _rows(file: CsvFile) -> list[tuple[Chunk, int]]:
    """The rows that hold values. This leaves out a row of units under the header."""
    rows = [
        (chunk, row)
        for chunk in file.chunks()
        for row, cells in enumerate(zip(*(c.to_pylist() for c in chunk.as_text()), strict=True))
        if any(re.fullmatch(r"[\d.,]+|gfx\w+", cell.strip(), re.IGNORECASE) for cell in cells)
    ]
    if not rows:
        raise ReadError(f"{file.path}:{file.header.line}: there is a header but no row of values")
    return rows


def _numbers(
    file: CsvFile, chunk: Chunk, row: int, spellings: Mapping[str, tuple[str, ...]]
) -> dict[str, int | float]:
    columns = {
        key: column
        for key, names in spellings.items()
        if (column := file.header.find(*names)) is not None
    }
    cells = [column.slice(row, 1) for column in chunk.as_text()]
    arrays = file.numbers(Chunk([chunk.lines[row]], cells, cells.copy), list(columns.values()))
    values = {key: array[0].as_py() for key, array in zip(columns, arrays, strict=True)}
    return {
        key: int(value) if value == int(value) else value
        for key, value in values.items()
        if value is not None and math.isfinite(value) and 0 <= value < 2**63
    }


def _text(file: CsvFile, chunk: Chunk, row: int, *names: str) -> str | None:
    column = file.header.find(*names)
    return None if column is None else chunk.text(column)[row].as_py()[:MAX_NAME_CHARS] or None

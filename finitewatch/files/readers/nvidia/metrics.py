"""Nsight Compute's labels and units, as metric names and factors to base units.

The base units are nanoseconds for a time, and otherwise bytes, hertz and amounts per second.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from finitewatch.files.readers.counter_names import canonical, is_nvidia_counter
from finitewatch.files.readers.text.units import bytes_in, multiple_of, nanoseconds_in

DURATION = "gpu__time_duration.sum"

_ELAPSED = ".avg.pct_of_peak_sustained_elapsed"
_ACTIVE = ".avg.pct_of_peak_sustained_active"
_PER_CYCLE = "smsp__sass_thread_inst_executed_op_{}_pred_on.sum.per_cycle_elapsed"
# From the section files of 2025.3. The labels after a bar are those of 2019 to 2021.
_LABELS = {
    "Duration": DURATION,
    "Elapsed Cycles": "gpc__cycles_elapsed.max",
    "SM Active Cycles": "sm__cycles_active.avg",
    "SM Frequency": "gpc__cycles_elapsed.avg.per_second",
    "DRAM Frequency|Memory Frequency": "dram__cycles_elapsed.avg.per_second",
    "Compute (SM) Throughput|SM [%]|Compute (SM) [%]": f"sm__throughput{_ELAPSED}",
    "Memory Throughput|Memory [%]": f"gpu__compute_memory_throughput{_ELAPSED}",
    "DRAM Throughput|SOL DRAM|SOL FB": f"gpu__dram_throughput{_ELAPSED}",
    "L2 Cache Throughput|SOL L2 Cache|SOL L2": f"lts__throughput{_ELAPSED}",
    "L1/TEX Cache Throughput|SOL L1/TEX Cache|SOL TEX": f"l1tex__throughput{_ACTIVE}",
    "L1/TEX Hit Rate": "l1tex__t_sector_hit_rate.pct",
    "L2 Hit Rate": "lts__t_sector_hit_rate.pct",
    "Executed Ipc Active": "sm__inst_executed.avg.per_cycle_active",
    "Executed Ipc Elapsed": "sm__inst_executed.avg.per_cycle_elapsed",
    "Executed Instructions": "smsp__inst_executed.sum",
    "Issued Instructions": "smsp__inst_issued.sum",
    "Theoretical Occupancy": "sm__maximum_warps_per_active_cycle_pct",
    "Achieved Occupancy": f"sm__warps_active{_ACTIVE}",
    "Avg. Active Threads Per Warp": "smsp__thread_inst_executed_per_inst_executed.ratio",
    "Branch Efficiency": "smsp__sass_average_branch_targets_threads_uniform.pct",
    "Grid Size": "launch__grid_size",
    "Block Size": "launch__block_size",
    "Threads": "launch__thread_count",
    "Registers Per Thread": "launch__registers_per_thread",
    "Waves Per SM": "launch__waves_per_multiprocessor",
    "DRAM Bandwidth": "dram__bytes.sum.per_second",
    "Theoretical DRAM Bytes Accessible": "dram__bytes.sum.peak_sustained",
    # The rows for half precision are left alone: versions multiply them by different factors.
    **{
        f"Predicated-On {op} Thread Instructions Executed Per Cycle": _PER_CYCLE.format(op.lower())
        for op in ("FADD", "FMUL", "FFMA", "DADD", "DMUL", "DFMA")
    },
}
_BY_LABEL = {label.lower(): name for group, name in _LABELS.items() for label in group.split("|")}
# Any other unit may stand for a factor.
_PLAIN_UNIT = re.compile(
    r"(|%|cycle|inst|instruction|warp|thread|block|register|sector|request|sm|tpc|op|ops|cluster"
    r"|wavefront|branch|branche|byte|line|sample|pass|passe|launch|conflict|entry|transaction)s?"
)
_BOTH = re.compile(r".*\((\w+__[\w.]+)\)")


def metric_name(label: str, unit: str, *, in_body: bool = False) -> str | None:
    """None for a row in the body of a section: there, one label stands for many metrics."""
    if both := _BOTH.fullmatch(label):
        label = both[1]
    if is_nvidia_counter(label) or re.fullmatch(r"\w+__\w+", label):
        return canonical(label)
    name = _BY_LABEL.get(label.lower())
    if label.lower() == "memory throughput" and "/" in unit:
        return "dram__bytes.sum.per_second"
    if in_body and not (name and ("per_cycle_elapsed" in name or name.startswith("dram__"))):
        return None
    return name or (None if label.startswith(("_", "^", "*")) or ":" in label else label)


class Measure(NamedTuple):
    name: str
    fits: Callable[[str], int | None]


def measure_of(metric: str) -> Measure | None:
    """What one of the metrics measures from which a roofline is made."""
    if re.fullmatch(r"gpu__time_(duration|active)\.sum", metric):
        return Measure("time", nanoseconds_in)
    return Measure("size", bytes_in) if re.fullmatch(r"\w+_bytes\w*\.sum", metric) else None


def to_base(unit: str) -> float | None:
    above, _, below = unit.lower().partition("/")
    size = nanoseconds_in(above) or _size(above)
    if per_time := nanoseconds_in(below):
        return size and float(size * (10**9 // per_time))
    return size and (per := _size(below)) and size / per


def _size(unit: str) -> int | None:
    return (
        1 if _PLAIN_UNIT.fullmatch(unit) else multiple_of("bytes?|b|hz|cycles?|inst|sectors?", unit)
    )

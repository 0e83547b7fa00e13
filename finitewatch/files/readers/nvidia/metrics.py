"""Nsight Compute's labels and units, as metric names and factors to base units.

The base units are nanoseconds for a time, and otherwise bytes, hertz and amounts per second.
"""

import re

from finitewatch.files.readers.counter_names import canonical, is_nvidia_counter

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
_SECONDS = {
    spelling: size
    for prefix, size in {"n": 1e-9, "u": 1e-6, "µ": 1e-6, "m": 1e-3, "": 1.0}.items()
    for spelling in (f"{prefix}s", f"{prefix}second")
}
_PREFIXED = re.compile(r"([kmgtp])(bytes?|b|hz)")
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


def is_time(unit: str) -> bool:
    return unit.lower() in _SECONDS


def to_base(unit: str) -> float:
    """Prefixes are powers of 1000."""
    above, _, below = unit.lower().partition("/")
    if above in _SECONDS:
        return round(_SECONDS[above] * 1e9) / _size(below)
    return _size(above) * (round(1 / _SECONDS[below]) if below in _SECONDS else 1 / _size(below))


def _size(unit: str) -> float:
    prefixed = _PREFIXED.fullmatch(unit)
    return float(1000 ** ("kmgtp".index(prefixed[1]) + 1)) if prefixed else 1.0

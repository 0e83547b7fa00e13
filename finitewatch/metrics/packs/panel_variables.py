"""The variables that rocprof-compute derives for its panels, as formulas."""

import re

from finitewatch.metrics.packs.norm import Norm

_NANOSECONDS = "(End_Timestamp - Start_Timestamp)"
_DENOMINATORS = {
    Norm.PER_KERNEL: "1",
    Norm.PER_WAVE: "SQ_WAVES",
    Norm.PER_CYCLE: "$GRBM_GUI_ACTIVE_PER_XCD",
    Norm.PER_SECOND: f"{_NANOSECONDS} / 1e9",
}
_CHANNELS = ("num_hbm_channels", "num_memory_channels")  # renamed in rocprof-compute 3.8
_DERIVED = {
    **{
        f"{counter}_PER_XCD": f"{counter} / $num_xcd"
        for counter in ("GRBM_GUI_ACTIVE", "GRBM_COUNT", "GRBM_SPI_BUSY")
    },
    "hbmBandwidth": "$max_mclk / 1000 * 32 * $num_hbm_channels",
    "kernelBusyCycles": f"ROUND(AVG({_NANOSECONDS} / 1000 * $max_sclk))",
    "numActiveCUs": (
        "TO_INT(MIN(8 * $_busy / $max_waves_per_cu + MIN($_busy % $max_waves_per_cu, 8), "
        "$cu_per_gpu))"
    ),
}
# By whether the panels use SUM: the release that added SUM also changed this formula.
_BUSY = {
    False: "ROUND(AVG(4 * SQ_BUSY_CU_CYCLES / $GRBM_GUI_ACTIVE_PER_XCD))",
    True: "ROUND(SUM(4 * SQ_BUSY_CU_CYCLES) / SUM($GRBM_GUI_ACTIVE_PER_XCD))",
}
_VARIABLE = re.compile(r"\$(\w+)")


def substitute(formula: str, norm: Norm, *, has_sums: bool) -> str:
    """Expands the derived variables. Those that remain describe the machine."""
    derived = _DERIVED | {"denom": _DENOMINATORS[norm], "_busy": _BUSY[has_sums]}

    def expand(found: re.Match[str]) -> str:
        if found[1] in _CHANNELS:
            return f"COALESCE(${_CHANNELS[0]}, ${_CHANNELS[1]})"
        return f"({_VARIABLE.sub(expand, derived[found[1]])})" if found[1] in derived else found[0]

    return _VARIABLE.sub(expand, formula)

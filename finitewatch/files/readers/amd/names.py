"""The columns that describe a dispatch, under each name that a profiler has given them."""

import re

from finitewatch.files.readers.counter_names import canonical
from finitewatch.protocol.kernel_records import DISPATCH

KERNEL_NAMES = ("Kernel_Name", "KernelName")
COUNTER, VALUE = "Counter_Name", "Counter_Value"
START, END, GRID, GPU = "Start_Timestamp", "End_Timestamp", "Grid_Size", "GPU_ID"

_OLD_NAMES = {
    DISPATCH: "index",
    GPU: "gpu-id",
    GRID: "grd",
    START: "beginns",
    END: "endns",
    "Workgroup_Size": "wgr",
    "LDS_Per_Workgroup": "lds lds_block_size",
    "Scratch_Per_Workitem": "scr scratch_size",
    "Arch_VGPR": "vgpr vgpr_count",
    "Accum_VGPR": "accum_vgpr_count",
    "SGPR": "sgpr_count",
    "Wave_Size": "",
}
# From each lower-case spelling to the column's name.
OF_DISPATCH = {
    spelling: name
    for name, old_names in _OLD_NAMES.items()
    for spelling in (name.lower(), *old_names.split())
}
# Joining the passes leaves copies with a numbered suffix.
_BOOKKEEPING = re.compile(
    r"(kernel_?name|obj|sig|fbar|pid|tid|guid|kind|queue[-_](id|index)|dispatchns|completens"
    r"|(correlation|kernel|agent|process|thread|stream)_id|xcc_index|unnamed: \d+)(_\d+)?"
    r"|wave_size_\d+|",
    re.IGNORECASE,
)


def record_name(column: str) -> str | None:
    """None for a column that no formula needs."""
    if _BOOKKEEPING.fullmatch(column):
        return None
    return OF_DISPATCH.get(column.lower()) or canonical(column)

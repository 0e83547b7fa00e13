"""Which GPU a sender has: as it says, or else as its counters' names suggest."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from finitewatch.protocol.source import Variable

STATED = "gpu_arch"
ASSUMED = "assumed_gpu_arch"

# The first that fits wins. Each AMD generation has most of the counters of the one before.
_MARKS = {
    "gfx950": re.compile(r"^(TCC_EA0_RDREQ_(64|128)B|SQ_INSTS_VALU_MFMA_MOPS_F6F4)", re.MULTILINE),
    "gfx942": re.compile(r"^(TCC_EA0_|SQ_INSTS_VALU_MFMA_MOPS_F8)", re.MULTILINE),
    "gfx90a": re.compile(r"^((SQ|TCC|TCP|GRBM)_|(FETCH|WRITE)_SIZE$)", re.MULTILINE),
    "sm_": re.compile(r"^(gpu|sm|smsp|dram|lts|l1tex)__", re.MULTILINE),
}
_SAME_AS = {"gfx940": "gfx942", "gfx941": "gfx942"}


def stated(variables: Mapping[str, Variable]) -> str | None:
    if STATED not in variables:
        return None
    return str(variables[STATED]).partition(":")[0].lower()  # gfx90a:sramecc+:xnack-


def fits(architecture: str, patterns: Iterable[str]) -> bool:
    names = (architecture, _SAME_AS.get(architecture, architecture))
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


@lru_cache(maxsize=128)
def _fitting(names: str) -> list[str]:
    return [name for name, marks in _MARKS.items() if marks.search(names)]


def with_assumed(
    variables: Mapping[str, Variable], columns: Iterable[str], before: Mapping[str, Variable]
) -> dict[str, Variable]:
    """Counter sets rotate, so what the job's earlier records showed, in `before`, still holds."""
    if STATED in variables:
        return dict(variables)
    fitting, earlier = _fitting("\n".join(columns)), before.get(ASSUMED)
    if earlier in _MARKS and (not fitting or str(earlier)[:2] == fitting[0][:2]):
        fitting = [name for name in _MARKS if name in (*fitting, earlier)]
    return {**variables, ASSUMED: fitting[0]} if fitting else dict(variables)
